// Shows a growing answer as Markdown. The server parses it, and this builds only the elements listed here.

import {parseMarkdown} from "./api.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 blockquote ul ol li hr pre code em strong s table thead tbody tr th td".split(" "));
const PAUSE_MS = 150;

function build(node) {
  if (typeof node === "string") return node;
  const element = document.createElement(TAGS.has(node.tag) ? node.tag : "span");
  if (node.align) element.style.textAlign = node.align;
  if (node.tag === "li" && "number" in node) element.value = node.number;
  for (const child of node.children) element.append(build(child));
  return element;
}

// Answers are parsed one at a time, so that reloading a long chat does not flood the server.
let queue = Promise.resolve();

export class MarkdownView {
  #element;
  #text = "";
  #parsed = "";  // the text that the formatted part stands for
  #rest = new Text();  // what has arrived since
  #busy = false;

  constructor(element) {
    this.#element = element;
    element.append(this.#rest);
  }

  /** `text` starts with the text of the last call. It stays plain if the server cannot parse it. */
  show(text) {
    this.#text = text;
    this.#showRest();
    if (!this.#busy) this.#format();
  }

  #showRest() {
    const rest = this.#text.slice(this.#parsed.length), last = this.#element.lastElementChild;
    if (this.#rest.data !== rest) this.#rest.data = rest;
    if (rest) (last?.matches("p, pre") ? last : this.#element).append(this.#rest);
  }

  async #format() {
    this.#busy = true;
    while (this.#parsed !== this.#text && this.#element.isConnected) {
      const text = this.#text, started = performance.now();
      const tree = await (queue = queue.then(() => parseMarkdown(text)).catch(() => null));
      if (tree) {
        this.#replace(tree.map(build));
        this.#parsed = text;
        this.#showRest();
      } else if (text === this.#text) break;
      // Parsing shares the server's CPU with the model, so a long answer is parsed less often.
      const pause = Math.min(PAUSE_MS + 10 * (performance.now() - started), 2000);
      await new Promise(resolve => setTimeout(resolve, pause));
    }
    this.#busy = false;
  }

  /** Blocks that have not changed stay in place, and so does a selection in them. */
  #replace(blocks) {
    this.#rest.remove();
    const old = [...this.#element.children];
    let same = 0;
    while (same < old.length && old[same].isEqualNode(blocks[same] ?? null)) same++;
    old.slice(same).forEach(each => each.remove());
    blocks.slice(same).forEach(each => this.#element.append(each));
  }
}
