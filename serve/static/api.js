// Calls to the server. Paths are relative, so the page also works behind a prefix. Errors are in words.

const UNREACHABLE = "The server doesn’t answer. Is heedful serve still running?";

async function send(path, options) {
  const response = await fetch(path, options).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `The server answered with status ${response.status}.`);
}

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
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error);
      signal.throwIfAborted();
      yield event;
    }
  }
}
