// Calls to the server. URLs are relative, so the page also works under a proxy's prefix.

import {randomId} from "./dom.js";

const PROGRESS_EVERY_MS = 400;
let key = "";

/** `kind` is "unreachable", "broken", "proxy", "stopped", or "server" for an error in the API's own form. */
export class Failure extends Error {
  constructor(kind, {message = "", status = 0, code = null} = {}) {
    super(message);
    Object.assign(this, {kind, status, code});
  }
}

export function setKey(value) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(value.trim()));
}

function failureOf(status, body) {
  try {
    const {message, code} = JSON.parse(body).error;
    if (typeof message === "string") return new Failure("server", {message, status, code});
  } catch {
    // The body is not in the API's form, so something else answered.
  }
  return new Failure("proxy", {status});
}

async function call(path, options = {}) {
  let response, body;
  try {
    response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
    body = await response.text();
  } catch {
    throw new Failure("unreachable");
  }
  if (!response.ok) throw failureOf(response.status, body);
  try {
    return JSON.parse(body);
  } catch {
    throw new Failure("proxy", {status: response.status});
  }
}

export const describeServer = signal => call("page/server", {signal});

export const parseMarkdown = text => call("page/markdown", {method: "POST", body: text});

/** Report a request's progress for as long as `isWaiting()` holds. */
async function followProgress(id, isWaiting, onProgress) {
  while (isWaiting()) {
    await new Promise(resolve => setTimeout(resolve, PROGRESS_EVERY_MS));
    // If this call fails, the request itself will say why.
    const progress = isWaiting() && await call(`page/progress/${id}`).catch(() => null);
    if (progress?.stage && isWaiting()) onProgress(progress);
  }
}

/** Stream a chat completion to `onChunk`. This uses XMLHttpRequest, since fetch cannot measure an upload. */
export function streamChat(body, {signal, onProgress, onChunk}) {
  return new Promise((resolve, reject) => {
    if (signal.aborted) return reject(new Failure("stopped"));
    const request = new XMLHttpRequest(), id = randomId();
    let offset = 0, complete = false;

    function readEvents() {
      const text = request.responseText;
      for (let end; (end = text.indexOf("\n\n", offset)) >= 0; offset = end + 2) {
        const line = text.slice(offset, end);
        if (line === "data: [DONE]") complete = true;
        else if (line.startsWith("data: ")) {
          const chunk = JSON.parse(line.slice("data: ".length));
          if (chunk.error) throw new Failure("server", chunk.error);
          onChunk(chunk);
        }
      }
    }

    const isStream = () => request.getResponseHeader("Content-Type")?.startsWith("text/event-stream");
    request.onprogress = request.onreadystatechange = () => {
      try {
        if (isStream()) readEvents();
      } catch (error) {
        reject(error instanceof Failure ? error : new Failure("broken"));
        request.abort();
      }
    };
    request.onloadend = () => {
      if (complete) resolve();
      else if (signal.aborted) reject(new Failure("stopped"));
      else if (request.status && !isStream()) reject(failureOf(request.status, request.responseText));
      else reject(new Failure("broken"));
    };
    request.upload.onprogress = ({loaded, total}) => onProgress({stage: "uploading", share: loaded / total});
    request.upload.onload = () => {
      onProgress({stage: "opening"});
      followProgress(id, () => request.readyState === XMLHttpRequest.OPENED, onProgress);
    };
    signal.addEventListener("abort", () => request.abort());
    request.open("POST", "v1/chat/completions");
    request.setRequestHeader("Content-Type", "application/json");
    request.setRequestHeader("X-Progress-Id", id);
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    request.send(body);
  });
}
