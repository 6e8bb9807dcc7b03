// Keeps this tab's chat over a reload. Text goes to sessionStorage, and files, which are larger, to IndexedDB.

import {randomId, showError} from "./dom.js";

const STATE = `foveal ${location.pathname}`;
const FILES_KEPT_MS = 7 * 24 * 60 * 60 * 1000;  // a closed tab cannot delete its own
const inMemory = new Map();
let database, warned = false;

function warnOnce() {
  if (!warned) showError("The browser could not store this chat, so a reload may lose it.");
  warned = true;
}

export function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(STATE)) ?? {};
  } catch {
    return {};
  }
}

export function saveState(state) {
  try {
    sessionStorage.setItem(STATE, JSON.stringify(state));
  } catch {
    warnOnce();
  }
}

/** Run `action` on the store of files, and give its result once the transaction is complete. */
async function withFiles(mode, action) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("foveal", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("files", mode), request = action(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Store a file, and give the attachment that stands for it. Its id starts with the time, so ids sort by age. */
export function storeFile(file) {
  const id = `${Date.now()} ${randomId()}`;
  inMemory.set(id, file);
  withFiles("readwrite", files => files.put(file, id)).catch(warnOnce);
  return {id, name: file.name, type: file.type, size: file.size};
}

/** An attachment's file, or undefined if the browser no longer has it. */
export async function fileOf({id}) {
  return inMemory.get(id) ?? await withFiles("readonly", files => files.get(id)).catch(() => undefined);
}

function deleteFiles(keys) {
  withFiles("readwrite", files => files.delete(keys)).catch(() => {});  // without a database, nothing was stored
}

export function forgetFile({id}) {
  inMemory.delete(id);
  deleteFiles(id);
}

export function forgetOldFiles() {
  deleteFiles(IDBKeyRange.upperBound(String(Date.now() - FILES_KEPT_MS)));
}
