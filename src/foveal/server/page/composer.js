// The message that is being written: its text and its attachments.

import {fillChip, removeWithThumbnails} from "./attachments.js";
import {add, byId} from "./dom.js";
import {forgetFile} from "./storage.js";

export class Composer {
  attachments = [];
  #box = byId("text");
  #chips = byId("pending");
  #onChange;

  constructor({onChange, onFiles, onSend}) {
    this.#onChange = this.#box.oninput = onChange;
    this.#box.onkeydown = event => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!event.repeat) onSend();
    };
    this.#box.onpaste = event => onFiles([...event.clipboardData.files]);
    const picker = byId("files");
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      onFiles([...picker.files]);
      picker.value = "";
    };
    document.ondragover = document.ondragleave = document.ondrop = event => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", event.type === "dragover");
      if (event.type === "drop") onFiles([...event.dataTransfer.files]);
    };
  }

  get draft() {
    return {question: this.#box.value, attachments: this.attachments};
  }

  get isEmpty() {
    return !this.#box.value.trim() && !this.attachments.length;
  }

  attach(attachment) {
    this.attachments.push(attachment);
    const chip = add(this.#chips, "button", {type: "button", ariaLabel: `Remove ${attachment.name}`});
    fillChip(chip, attachment);
    add(chip, "span", {textContent: "×"});
    chip.onclick = () => {
      this.attachments = this.attachments.filter(each => each !== attachment);
      forgetFile(attachment);
      removeWithThumbnails(chip);
      this.#onChange();
    };
  }

  /** Put a message back, in front of whatever has been typed since. */
  restore({question, attachments}) {
    this.#box.value = [question, this.#box.value].filter(Boolean).join("\n\n");
    attachments.forEach(each => this.attach(each));
  }

  focus() {
    this.#box.focus();
  }

  /** Empty the composer, and give what it held. */
  take() {
    const draft = this.draft;
    this.#box.value = "";
    this.attachments = [];
    [...this.#chips.children].forEach(removeWithThumbnails);
    return draft;
  }
}
