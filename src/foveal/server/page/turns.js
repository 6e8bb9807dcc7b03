// Gets the answer to one turn. A turn's state is "running", "done", "stopped" or "failed".

import {streamChat} from "./api.js";
import {FileProblem, partOf, sizeProblem} from "./attachments.js";
import {cutShort, describeTimings, withoutFlags} from "./wording.js";

export function newTurn({question, attachments}) {
  return {question, attachments, state: "running", answer: "", reasoning: "", warnings: [], note: "", timings: ""};
}

/** The model sees an earlier turn if it was answered, even in part. */
export const isAnswered = turn => turn.state === "done" || Boolean(turn.answer);

export const attachmentsOf = turns => turns.flatMap(turn => turn.attachments);

async function bodyOf(turns, detail, maxBodyBytes) {
  attachmentsOf(turns).forEach((each, at, all) => {
    const problem = sizeProblem(each, all.slice(0, at), maxBodyBytes);
    if (problem) throw new FileProblem(problem);
  });
  const messages = [];
  for (const turn of turns) {
    const parts = await Promise.all(turn.attachments.map(each => partOf(each, detail)));
    messages.push({role: "user", content: [...parts, {type: "text", text: turn.question}]});
    if (turn.state !== "running") messages.push({role: "assistant", content: turn.answer});
  }
  const body = new Blob([JSON.stringify({messages, stream: true, stream_options: {include_usage: true}})]);
  if (body.size > maxBodyBytes) {
    throw new FileProblem("This chat is too large for the server. Send less, or start a new chat.");
  }
  return body;
}

/** Write the answer into `turn` as it arrives. This throws if the answer does not come to its end. */
export async function answer(turn, history, {server, detail, signal, onProgress, onChange}) {
  const turns = [...history, turn], names = attachmentsOf(turns).map(each => each.name);
  // Every request carries the earlier files too, so the server repeats its warnings about them.
  const known = history.flatMap(each => each.warnings);
  let finish, tokens;

  function onChunk(chunk) {
    const choice = chunk.choices[0];
    turn.answer += choice?.delta.content ?? "";
    turn.reasoning += choice?.delta.reasoning ?? "";
    const warnings = (chunk.warnings ?? []).map(each => withoutFlags(each, names));
    turn.warnings.push(...warnings.filter(each => !known.includes(each)));
    if (chunk.timings) turn.timings = describeTimings(chunk.timings);
    finish = choice?.finish_reason ?? finish;
    tokens = chunk.usage?.total_tokens ?? tokens;
    onChange();
  }

  await streamChat(await bodyOf(turns, detail, server.max_body_bytes), {signal, onProgress, onChunk});
  turn.state = "done";
  if (finish === "length") turn.note = cutShort(tokens, server.context);
  else if (!turn.answer.trim()) turn.note = "The model gave an empty answer.";
}
