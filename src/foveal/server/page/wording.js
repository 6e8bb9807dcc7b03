// What the page says about failures and progress. The server's advice names flags, which the page lacks.

const FLAG = /(^|\s)--[a-z]/;
const NAME_MARK = /\0(\d+)\0/g;

export const megabytes = bytes => `${Number((bytes / 2 ** 20).toFixed(1)).toLocaleString("en")} MB`;

/** A server's message without the advice that names a flag. File names stay whole, whatever is in them. */
export function withoutFlags(message, names) {
  const odd = names.filter(name => /--|\.\s|, or /.test(name));
  return odd
    .reduce((text, name, at) => text.replaceAll(name, `\0${at}\0`), message)
    .replace(/ \(--[a-z-]+\)/g, "")
    .split(/(?<=\.) /)
    .map(sentence => FLAG.test(sentence) ? sentence.replace(/, or .*/, ".") : sentence)
    .filter((sentence, at) => at === 0 || !FLAG.test(sentence))
    .join(" ")
    .replace(NAME_MARK, (_, at) => odd[at]);
}

function contextAdvice({names, hasHistory, detail}) {
  const ways = [];
  if (hasHistory) ways.push("start a new chat");
  if (names.length && detail !== "low") ways.push("set Detail to low");
  ways.push(names.length ? "send fewer or shorter files" : "shorten the message");
  return `To make room, ${new Intl.ListFormat("en", {type: "disjunction"}).format(ways)}.`;
}

/** `chat` has the `names` of all files that were sent, `hasHistory` and `detail`. */
export function explain(failure, chat = {names: []}) {
  const {kind, status, code, message} = failure;
  if (kind === "unreachable") return "The server cannot be reached. Check that it is running.";
  if (kind === "broken") return "The connection to the server was lost before the answer was complete.";
  if (kind === "proxy" && status === 413) return "A proxy in front of the server refused this much data. Send smaller files.";
  if (kind === "proxy") return `A proxy answered in place of the server, with status ${status}. The server may be down or still starting.`;
  if (status === 401) return "The server needs its API key. Enter it at the top of the page.";
  if (status === 429) return "The server is busy with other requests. Try again in a moment.";
  if (code === "context_length_exceeded") return `${message.split(/(?<=\.) /)[0]} ${contextAdvice(chat)}`;
  if (status !== 400 && status !== 413) return message;
  const countsHistory = chat.hasHistory && message.includes("--max-media");
  return withoutFlags(message, chat.names) + (countsHistory ? " Earlier messages count too, so a new chat makes room." : "");
}

export function cutShort(tokens, context) {
  const reason = tokens >= context
    ? `this chat has filled the model's context of ${context.toLocaleString("en")} tokens`
    : "the server has no memory for a longer answer";
  return `Cut short: ${reason}. Start a new chat to go on.`;
}

export function describeProgress({stage, file, share}) {
  const label = {
    preparing: "Preparing",
    uploading: "Uploading",
    opening: file ? `Opening ${file}` : "Starting",
    rendering: `Rendering the pages of ${file}`,
    waiting: "Waiting for the model",
    reading: "Reading",
  }[stage];
  return share === undefined ? `${label}…` : `${label}… ${Math.floor(100 * share)}%`;
}

export function describeTimings({prompt_n, cache_n, prompt_ms, predicted_n, predicted_per_second}) {
  return `${prompt_n + cache_n} prompt tokens, ${cache_n} cached · first token in ` +
    `${(prompt_ms / 1000).toFixed(2)} s · ${predicted_n} tokens at ${predicted_per_second.toFixed(1)} a second`;
}
