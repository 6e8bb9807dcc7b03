// Holds the chat's state, and connects the controls to it.

import {describeServer, setKey} from "./api.js";
import {FileProblem, sizeProblem} from "./attachments.js";
import {Composer} from "./composer.js";
import {byId, showError, singleClick} from "./dom.js";
import {forgetFile, forgetOldFiles, loadState, saveState, storeFile} from "./storage.js";
import {TurnView} from "./transcript.js";
import {answer, attachmentsOf, isAnswered, newTurn} from "./turns.js";
import {explain} from "./wording.js";

const CONNECT_TIMEOUT_MS = 10_000;
const key = byId("key"), detail = byId("detail");
const views = new Map();  // each turn with its view, oldest first
const composer = new Composer({onChange: save, onFiles: attach, onSend: send});
let server = null;  // the model's name and limits, once they are known
let running = null;  // the AbortController of the open request
let connecting;  // settles once the server has been asked for its limits

const turns = () => [...views.keys()];

function save() {
  saveState({turns: turns(), draft: composer.draft, detail: detail.value, key: key.value});
}

function refresh() {
  const last = turns().at(-1);
  // Later answers may build on a partial one, so that can be replaced only while it is the last.
  for (const [turn, view] of views) view.update(!running && turn.state !== "done" && (turn === last || !turn.answer));
  byId("send").disabled = Boolean(running);
  byId("stop").hidden = !running;
  save();
}

function showKeyMessage(message, invalid = false) {
  byId("key-row").hidden = false;
  byId("key-message").textContent = message;
  key.ariaInvalid = invalid;
}

/** Ask for the model and its limits. This also checks the key before any file is uploaded. */
async function connect(signal) {
  const tried = key.value;
  setKey(tried);
  try {
    server = await describeServer(signal);
  } catch (failure) {
    if (failure.kind === "server" && failure.status === 401 && tried === key.value) {
      showKeyMessage(tried ? "This key is wrong." : "This server needs an API key.", Boolean(tried));
    }
    throw failure;
  }
  byId("model").textContent = byId("model").title = server.model;
  if (!byId("key-row").hidden && tried === key.value) showKeyMessage("The key is accepted.");
}

function connectAndReport() {
  showError("");
  connecting = connect(AbortSignal.timeout(CONNECT_TIMEOUT_MS)).then(refresh, failure => {
    if (failure.kind !== "server" || failure.status !== 401) showError(explain(failure));
  });
}

async function attach(files) {
  if (!files.length) return;
  await connecting;
  showError(files.map(file => {
    const others = [...attachmentsOf(turns().filter(each => each.state === "running" || isAnswered(each))), ...composer.attachments];
    // While the limit is unknown the file is accepted, and sending checks it.
    const problem = server ? sizeProblem(file, others, server.max_body_bytes) : "";
    if (!problem) composer.attach(storeFile(file));
    return problem;
  }).filter(Boolean).join("\n"));
  save();
}

function addTurn(turn) {
  const onRetry = () => {
    removeTurn(turn);
    ask(turn);
  };
  views.set(turn, new TurnView(turn, {onRetry, onEdit: () => edit(turn)}));
  return views.get(turn);
}

function removeTurn(turn) {
  views.get(turn).remove();
  views.delete(turn);
}

function edit(turn) {
  removeTurn(turn);
  composer.restore(turn);
  composer.focus();
  refresh();
}

function send() {
  if (!running && !composer.isEmpty) ask(composer.take());
}

async function ask(message) {
  const history = turns().filter(isAnswered), turn = newTurn(message), view = addTurn(turn);
  const {signal} = running = new AbortController(), chosen = detail.value;
  showError("");
  refresh();
  view.showProgress({stage: "preparing"});
  try {
    await connect(signal);
    byId("key-row").hidden = true;
    const onProgress = progress => view.showProgress(progress), onChange = () => view.update();
    await answer(turn, history, {server, detail: chosen, signal, onProgress, onChange});
  } catch (failure) {
    const names = attachmentsOf([...history, turn]).map(each => each.name);
    turn.state = signal.aborted ? "stopped" : "failed";
    turn.note = signal.aborted ? "Stopped." : explain(failure, {names, hasHistory: history.length > 0, detail: chosen});
    // A message that has to change goes back to the composer, unless the next one is being written there.
    const mustChange = failure instanceof FileProblem || [400, 413].includes(failure.status);
    if (mustChange && composer.isEmpty && views.has(turn)) {
      edit(turn);
      showError(turn.note);
    }
  }
  running = null;
  refresh();
}

/** The typed text stays, so that a question which did not fit the old chat can be asked in the new one. */
function newChat() {
  running?.abort();
  const draft = composer.take();
  composer.restore({question: draft.question, attachments: []});
  attachmentsOf([...turns(), draft]).forEach(forgetFile);
  turns().forEach(removeTurn);
  showError("");
  refresh();
}

function restore(state) {
  key.value = state.key ?? "";
  setKey(key.value);
  detail.value = state.detail ?? "auto";
  for (const turn of state.turns ?? []) {
    if (turn.state === "running") Object.assign(turn, {state: "stopped", note: "Stopped, because the page was reloaded."});
    addTurn(turn);
  }
  if (state.draft) composer.restore(state.draft);
}

byId("send").onclick = singleClick(send);
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = newChat;
detail.onchange = save;
key.onchange = connectAndReport;
window.onpagehide = save;

restore(loadState());
connectAndReport();
refresh();
forgetOldFiles();
