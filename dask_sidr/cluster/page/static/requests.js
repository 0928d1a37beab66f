// Talks to the scheduler. A request that gets no answer is made again.

const POLL_MS = 700;
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

// Its `status` is that of the reply, or undefined if none came.
class Failure extends Error {}

// With a token, this posts `body`.
export async function ask(path, token, body = {}, patience = 8000) {
  const post = token && { method: "POST", headers: { "X-Sidr-Token": encodeURIComponent(token) }, body: JSON.stringify(body) };
  let reply;
  try {
    reply = await fetch(path, { ...post, signal: AbortSignal.timeout(patience) });
    if (reply.ok) return await reply.json();
  } catch {
    reply = null;
  }
  throw Object.assign(new Failure(), { status: reply?.status });
}

// Asks until an answer comes. That is null if the scheduler refuses, since asking again cannot help.
export async function insist(path, token, body) {
  for (;; await sleep(POLL_MS)) {
    try {
      return await ask(path, token, body);
    } catch (failure) {
      if ([400, 403, 404].includes(failure.status)) return null;
    }
  }
}

// Runs a step for as long as the page is open and in view. The step may return how long to rest.
// The function that this returns cuts the rest short.
export function repeat(step, failed = () => {}) {
  let wake;
  (async () => {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      const rest = document.hidden ? POLL_MS : await step().catch((error) => void (error instanceof Failure ? failed(error) : reportError(error)));
      await Promise.race([woken, sleep(rest ?? POLL_MS)]);
    }
  })();
  return () => wake();
}
