// Calls to the server. Paths are relative, so the page also works behind a prefix. Errors are in words.

const UNREACHABLE = "The server doesn’t answer. Is heedful serve still running?";

/** The API key lasts as long as the tab. */
export const useKey = (key) => sessionStorage.setItem("key", key);

async function send(path, options) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options?.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw failure(error ?? `The server answered with status ${response.status}.`, response.status);
}

/** TGI's error is a text, and OpenAI's has a message. */
const failure = (error, status) => Object.assign(new Error(error.message ?? error), { status });

function unreachable() {
  throw new Error(UNREACHABLE);
}

export const get = async (path) => (await send(path)).json();

export const request = (path, body, signal) =>
  send(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });

export const post = async (path, body, signal) => (await request(path, body, signal)).json();

/** The server-sent events of an answer. */
export async function* stream(path, body, signal) {
  const reader = (await request(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read().catch(unreachable)).done;) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw failure(event.error);
      signal.throwIfAborted();
      yield event;
    }
  }
}
