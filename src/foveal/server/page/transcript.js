// Shows the chat. A turn is a question with its answer, as plain data that can be stored.

import {fillChip, removeWithThumbnails} from "./attachments.js";
import {add, addButton, byId, copyText, showError} from "./dom.js";
import {MarkdownView} from "./markdown.js";
import {describeProgress} from "./wording.js";

const AT_END_PX = 4;
const chat = byId("chat");

// The view follows the answer until the reader scrolls up, and again once they scroll to the end.
let following = true, lastTop = 0;

function noteScroll() {
  if (chat.scrollHeight - chat.scrollTop - chat.clientHeight <= AT_END_PX) following = true;
  else if (chat.scrollTop < lastTop) following = false;
  lastTop = chat.scrollTop;
}

function scrollToEnd() {
  chat.scrollTop = chat.scrollHeight;
  lastTop = chat.scrollTop;
}

const resizes = new ResizeObserver(() => {
  noteScroll();  // a scroll's event can come after the resize
  if (following) scrollToEnd();
});
resizes.observe(chat);
chat.onscroll = noteScroll;

export class TurnView {
  #turn;
  #section;
  #parts;
  #notesShown = "";

  constructor(turn, {onRetry, onEdit}) {
    this.#turn = turn;
    this.#section = add(chat, "section");
    const question = add(this.#section, "article", {className: "user"});
    const media = add(question, "div", {className: "media"});
    turn.attachments.forEach(each => fillChip(add(media, "span"), each, {controls: true}));
    add(question, "p", {textContent: turn.question, dir: "auto"});

    const reply = add(this.#section, "article", {className: "assistant"});
    const thought = add(reply, "details");
    add(thought, "summary", {textContent: "Reasoning"});
    const reasoning = add(thought, "p");
    const answer = new MarkdownView(add(reply, "div", {className: "answer", dir: "auto"}));
    const status = add(reply, "div", {className: "row status", role: "status", hidden: true});
    const bar = add(status, "progress", {ariaLabel: "Progress"}), stage = add(status, "span");
    const notes = add(reply, "div", {className: "notes"}), footer = add(reply, "div", {className: "row"});
    const copy = addButton(footer, "Copy", () => this.#copy(copy));
    const retry = addButton(footer, "Send again", onRetry), edit = addButton(footer, "Edit", onEdit);
    const timings = add(footer, "small");
    this.#parts = {reply, thought, reasoning, answer, status, bar, stage, notes, copy, retry, edit, timings};

    resizes.observe(this.#section);
    following = true;
    scrollToEnd();
  }

  /** `canRetry` says whether the turn may be sent again now. */
  update(canRetry = false) {
    const turn = this.#turn, running = turn.state === "running";
    const {reply, thought, reasoning, answer, status, copy, retry, edit, timings} = this.#parts;
    reply.ariaBusy = running && Boolean(turn.answer);  // a screen reader waits for the whole answer
    thought.hidden = !turn.reasoning;
    if (reasoning.textContent !== turn.reasoning) reasoning.textContent = turn.reasoning;
    answer.show(turn.answer);
    if (!running || turn.answer || turn.reasoning) status.hidden = true;
    this.#showNotes();
    copy.hidden = running || !turn.answer;
    retry.hidden = edit.hidden = !canRetry;
    timings.textContent = turn.timings;
  }

  showProgress(progress) {
    const {status, bar, stage} = this.#parts;
    status.hidden = false;
    stage.textContent = describeProgress(progress);
    if (progress.share >= 0) bar.value = progress.share;
    else bar.removeAttribute("value");
  }

  remove() {
    resizes.unobserve(this.#section);
    removeWithThumbnails(this.#section);
  }

  #showNotes() {
    const {warnings, note, state} = this.#turn, {notes} = this.#parts;
    const shown = JSON.stringify([warnings, note]);
    if (shown === this.#notesShown) return;
    this.#notesShown = shown;
    notes.replaceChildren();
    for (const each of warnings) add(notes, "p", {className: "warning", textContent: `Warning: ${each}`});
    const look = state === "failed" ? {className: "error", role: "alert"} : {className: "warning"};
    if (note) add(notes, "p", {...look, textContent: note});
  }

  async #copy(button) {
    try {
      await copyText(this.#turn.answer);
    } catch {
      return showError("The browser did not allow copying. Select the text, and copy it by hand.");
    }
    button.textContent = "Copied";
    setTimeout(() => button.textContent = "Copy", 1500);
  }
}
