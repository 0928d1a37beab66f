// The list of jobs, and one job's progress and commands.

import { ask, insist, repeat } from "./requests.js";
import { $, counted, duration, element, say } from "./text.js";
import { View } from "./view.js";

const SILENT_SECONDS = 4;
const ENDED = ["done", "failed", "cancelled"];
const id = location.pathname.split("/").pop();
// The job's progress when it last came, when that was, and whether the job has since been forgotten.
let progress, heard, unknown = false;

// The browser keeps the address of each job that it has opened with a token, for the list's links.
// A browser that forbids storage keeps none.
function addresses(change = () => {}) {
  try {
    const key = `sidr ${new URL(".", location).pathname}`, kept = JSON.parse(localStorage[key] ?? "{}");
    change(kept);
    localStorage[key] = JSON.stringify(kept);
    return kept;
  } catch {
    return {};
  }
}

function hear(news) {
  [progress, heard, unknown] = [news, Date.now(), false];
  showProgress();
}

function miss(failure) {
  unknown = failure.status === 404;
  showProgress();
}

// What was last heard is shown as the present only for a few seconds.
function showProgress() {
  const seconds = (Date.now() - (heard ?? performance.timeOrigin)) / 1000, silent = unknown || seconds > SILENT_SECONDS;
  const last = heard ? ` Last heard from ${id ? "the job" : "it"} at ${new Date(heard).toLocaleTimeString()}, ${duration(seconds)} ago.` : "";
  say("#notice", !silent ? "" : (unknown ? "The scheduler does not know this job." : "The scheduler does not answer; trying again.") + last);
  if (!progress) return;
  const ended = ENDED.includes(progress.status), status = silent && !ended ? "silent" : progress.status;
  $("#status").className = status;
  say("#status", { waiting: "waiting for workers", silent: "no answer" }[status] ?? status);
  Object.assign($("progress"), { max: progress.keyblocks_total, value: progress.keyblocks_done });
  const parts = [
    `${progress.keyblocks_done} of ${progress.keyblocks_total} blocks final`,
    `${progress.splits_done} of ${progress.splits_total} splits read`,
    counted(progress.workers, "worker"),
    progress.eta && !silent ? `${duration(progress.eta)} left` : "",
  ];
  say("#counts", parts.filter(Boolean).join(" · "));
  $("#pause").disabled = ended || progress.status === "paused";
  $("#resume").disabled = progress.status !== "paused";
  $("#cancel").disabled = $("#help").hidden = $("#next").hidden = ended;
}

const abouts = {};

async function showList() {
  const { jobs } = await ask("list.json"), body = $("tbody"), ids = jobs.map((job) => job.id);
  const kept = addresses((all) => Object.keys(all).slice(0, -200).forEach((old) => delete all[old]));
  // Rows stay while their jobs do, so that a link keeps the keyboard's focus.
  if ([...body.rows].map((row) => row.id).join() !== ids.join()) {
    body.replaceChildren(...ids.map((id) => element("tr", { id }, element("td", {}, element("a", {}, id)))));
  }
  const titles = [...$("thead tr").cells].map((cell) => cell.textContent);
  jobs.forEach((job, n) => {
    const row = body.rows[n], about = abouts[job.id], hidden = kept[job.id] ? "" : "(needs its token)";
    const texts = [about?.query ?? hidden, about ? about.output || "memory" : hidden, new Date(1000 * job.started).toLocaleString()];
    texts.push(job.status, `${job.keyblocks_done} of ${job.keyblocks_total}`, job.workers, duration(job.eta));
    texts.forEach((text, i) => ((row.cells[i + 1] ?? row.insertCell()).textContent = text));
    titles.forEach((title, i) => (row.cells[i].dataset.title = title));
    row.querySelector("a").href = job.id + (kept[job.id] ?? "");
  });
  hear(null);
  const lacking = ids.filter((id) => kept[id] && !(id in abouts));
  for (const id of lacking) abouts[id] = await insist(`${id}/about`, new URL(kept[id], location).searchParams.get("token"));
  if (lacking.length) return 0;
}

// Commands go out in order, and each is repeated until it arrives.
let commands = Promise.resolve();
const unsent = [];

function command(name, token, body) {
  const tell = () => say("#unsent", unsent.length ? `${unsent.join(", ")}: not confirmed by the scheduler yet; trying again.` : "");
  unsent.push(name[0].toUpperCase() + name.slice(1));
  const late = setTimeout(tell, 300);
  return (commands = commands.then(async () => {
    const reply = await insist(`${id}/${name}`, token, body);
    clearTimeout(late);
    const title = unsent.shift();
    if (!reply) say("#unsent", `${title}: refused by the scheduler.`);
    else if ($("#unsent").textContent) tell();
    return reply;
  }));
}

function cancelling({ output, durable }) {
  if (!output) return "The blocks that its program has received stay there.";
  return durable ? `The finished blocks in ${output} are kept, and the same query resumes from them.` : `All that it has written for ${output} is thrown away, and cannot be resumed.`;
}

async function showJob() {
  say("#job h1", (document.title = `Job ${id}`));
  $("#job").hidden = false;
  const token = new URLSearchParams(location.search).get("token"), about = token && (await insist(`${id}/about`, token));
  const poll = async () => hear(await ask(`${id}/progress`));
  if (!about) {
    $("#locked").hidden = false;
    return repeat(poll, miss);
  }
  say("#about", about.query + (about.output && ` → ${about.output}`));
  say("#question", `Cancel this job? ${cancelling(about)}`);
  $("#view").hidden = $("#buttons").hidden = false;
  const view = new View(about, {
    ask: (action, body, patience) => ask(`${id}/${action}`, token, body, patience),
    command: (name, body) => command(name, token, body),
    moved: () => addresses((all) => (all[id] = location.search + location.hash)),
    hasEnded: () => ENDED.includes(progress?.status),
    poll,
    hear,
    miss,
  });
  for (const [button, name] of [["#pause", "pause"], ["#resume", "resume"], ["#confirm", "cancel"]]) {
    $(button).onclick = () => command(name, token).then(view.refresh);
  }
  $("#cancel").onclick = () => $("dialog").showModal();
}

setInterval(showProgress, 500);
$("#list").hidden = Boolean(id);
id ? showJob() : repeat(showList, miss);
