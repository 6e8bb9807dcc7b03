// Small helpers for the document. Text always enters it as text, and never as HTML.

export const byId = id => document.getElementById(id);

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** A click handler that ignores the second click of a double click. */
export const singleClick = action => event => {
  event.preventDefault();
  if (event.detail < 2) action(event);
};

export function addButton(parent, label, action) {
  return add(parent, "button", {type: "button", textContent: label, onclick: singleClick(action)});
}

/** Show a message above the text box. An empty message hides it. */
export function showError(message) {
  Object.assign(byId("error"), {textContent: message, hidden: !message});
}

/** `crypto.randomUUID` is missing on plain HTTP, except at localhost. */
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The clipboard's API is missing on plain HTTP too.
  const focused = document.activeElement, box = add(document.body, "textarea", {value: text, readOnly: true});
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused?.focus();
  if (!copied) throw new Error("The browser refused to copy.");
}
