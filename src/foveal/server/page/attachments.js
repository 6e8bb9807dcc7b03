// An attached file: how it is shown, whether it fits in a request, and the part of a message that carries it.

import {add} from "./dom.js";
import {fileOf} from "./storage.js";
import {megabytes} from "./wording.js";

/** A file that cannot be sent. The message is for the user. */
export class FileProblem extends Error {}

const isVideo = attachment => attachment.type.startsWith("video/");

/** Fill `chip` with the file's kind and name. A thumbnail replaces the kind only once the browser has decoded it. */
export async function fillChip(chip, attachment, {controls = false} = {}) {
  Object.assign(chip, {className: "chip", title: attachment.name});
  const extension = attachment.name.match(/\.(\w{1,5})$/)?.[1] ?? "file";
  const kind = add(chip, "span", {className: "kind", textContent: extension.toUpperCase()});
  add(chip, "span", {className: "name", textContent: attachment.name});
  const file = (isVideo(attachment) || attachment.type.startsWith("image/")) && await fileOf(attachment);
  if (!file) return;
  const preview = document.createElement(isVideo(attachment) ? "video" : "img");
  const decoded = await new Promise(resolve => {
    // A browser can play the sound of a video whose frames it cannot decode.
    preview.onload = preview.onloadeddata = () => resolve(preview.naturalWidth || preview.videoWidth);
    preview.onerror = () => resolve(false);
    Object.assign(preview, {alt: "", controls, preload: "auto", src: URL.createObjectURL(file)});
  });
  if (decoded && chip.isConnected) kind.replaceWith(preview);
  else URL.revokeObjectURL(preview.src);
}

/** Remove an element, and free the files that its thumbnails hold. */
export function removeWithThumbnails(element) {
  element.querySelectorAll("img, video").forEach(each => URL.revokeObjectURL(each.src));
  element.remove();
}

/** Why `file` does not fit in a request beside `others`, or "" if it does. Base64 makes 3 bytes into 4. */
export function sizeProblem(file, others, maxBodyBytes) {
  const limit = maxBodyBytes * 3 / 4, used = others.reduce((sum, each) => sum + each.size, 0);
  if (file.size + used <= limit) return "";
  const facts = `${file.name} is too large: it is ${megabytes(file.size)}, and this server takes ${megabytes(limit)} of files in one chat.`;
  return file.size > limit
    ? `${facts} Attach a shorter or smaller copy.`
    : `${facts} Other files already take ${megabytes(used)}. Remove one, or start a new chat.`;
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** The server knows a file by its content, so a PDF also goes as an image_url, which can state a detail. */
export async function partOf(attachment, detail) {
  const data = await fileOf(attachment).then(base64Of).catch(() => {
    throw new FileProblem(`The browser can no longer read ${attachment.name}. Attach it again, in a new chat if it was sent before.`);
  });
  const type = isVideo(attachment) ? "video_url" : "image_url";
  const url = `data:application/octet-stream;name=${encodeURIComponent(attachment.name)};base64,${data}`;
  return {type, [type]: {url, detail}};
}
