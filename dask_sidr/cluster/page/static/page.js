// The list of jobs, and one job's progress and controls. Text from a job is only ever set as text.

import { Picture } from "./picture.js";

const POLL_MS = 700;
// Previews take at most one part in this many of one thread while their job runs.
const PREVIEW_REST = 30;
const ENDED = ["done", "failed", "cancelled"];
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], PageUp: [0, -10], PageDown: [0, 10] };

const $ = (selector) => document.querySelector(selector);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const id = location.pathname.split("/").pop();
const token = new URLSearchParams(location.search).get("token");
let variables, plane, picture, status;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

async function ask(path, body) {
  const post = { method: "POST", headers: { "X-Sidr-Token": token }, body: JSON.stringify(body) };
  const reply = await fetch(path, body ? post : {});
  if (!reply.ok) throw Object.assign(new Error(reply.statusText), { status: reply.status });
  return reply.json();
}

function complain(error) {
  say("#notice", error.status === 404 ? "The scheduler does not know this job." : "The scheduler does not answer.");
}

async function repeat(step) {
  for (;;) {
    try {
      if (!document.hidden) await step();
    } catch (error) {
      complain(error);
    }
    await sleep(POLL_MS);
  }
}

function timeLeft(seconds) {
  if (!seconds) return "";
  return seconds < 90 ? `${Math.ceil(seconds)} s` : seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

async function showList() {
  const { jobs } = await ask("list.json"), body = $("tbody");
  // Rows stay while their jobs do, so that a link keeps the keyboard's focus.
  if ([...body.rows].map((row) => row.id).join() !== jobs.map((job) => job.id).join()) {
    const link = (job) => element("td", {}, element("a", { href: job.id }, job.id));
    body.replaceChildren(...jobs.map((job) => element("tr", { id: job.id }, link(job))));
  }
  jobs.forEach((job, n) => {
    const texts = [job.status, `${job.keyblocks_done} of ${job.keyblocks_total}`, job.workers, timeLeft(job.eta)];
    texts.forEach((text, i) => ((body.rows[n].cells[i + 1] ?? body.rows[n].insertCell()).textContent = text));
  });
  say("#notice", "");
}

function showProgress(progress) {
  status = $("#status").className = progress.status;
  say("#status", status === "waiting" ? "waiting for workers" : status);
  Object.assign($("progress"), { max: progress.keyblocks_total, value: progress.keyblocks_done });
  const parts = [
    `${progress.keyblocks_done} of ${progress.keyblocks_total} blocks final`,
    `${progress.splits_done} of ${progress.splits_total} splits read`,
    `${progress.workers} worker${progress.workers === 1 ? "" : "s"}`,
    progress.eta ? `${timeLeft(progress.eta)} left` : "",
  ];
  say("#counts", parts.filter(Boolean).join(" · "));
  say("#notice", "");
  const ended = ENDED.includes(status);
  $("#pause").disabled = ended || status === "paused";
  $("#resume").disabled = status !== "paused";
  $("#cancel").disabled = $("#help").hidden = ended;
}

async function showStates() {
  const shown = picture, news = await ask(`${id}/states`, { plane: shown.plane });
  showProgress(news.progress);
  say("#reason", news.reason);
  if (shown.states !== news.states) Object.assign(shown, { states: news.states }).draw();
  if (shown !== picture) picture.draw();
}

async function showValues() {
  const shown = picture, blocks = shown.lacking().slice(0, 2000);
  if (!blocks.length) return;
  const reply = await ask(`${id}/previews`, { plane: shown.plane, blocks });
  if (!reply.blocks) return say("#readout", "No values: no worker is there, or the result is gone.");
  for (const [number, values] of reply.blocks) shown.fill(number, values);
  picture.draw();
  if (status === "running") await sleep(1000 * reply.seconds * PREVIEW_REST - POLL_MS);
}

async function showPlane() {
  const asked = structuredClone(plane), description = await ask(`${id}/plane`, { plane: asked });
  if (JSON.stringify(asked) !== JSON.stringify(plane)) return;
  picture = new Picture($("canvas"), variables[asked.variable], asked.shown, description);
  picture.plane = asked;
  for (const output of document.querySelectorAll("#selectors output")) {
    output.value = output.previousSibling.ariaValueText = description.axes[output.dataset.axis].labels[0];
  }
  await showStates();
}

function selector(title, names, chosen, choose) {
  const select = element("select", { name: title }, ...names.map((name) => element("option", {}, name)));
  select.selectedIndex = chosen;
  select.onchange = () => {
    choose(select.selectedIndex);
    showSelectors();
    $("#selectors").elements[title].focus();
    showPlane().catch(complain);
  };
  return element("label", {}, title, select);
}

function slider(variable, axis) {
  const input = element("input", { type: "range", max: variable.sizes[axis] - 1 });
  input.value = plane.at[axis];
  input.oninput = () => {
    plane.at[axis] = Number(input.value);
    showPlane().catch(complain);
  };
  const output = element("output");
  output.dataset.axis = axis;
  return element("label", {}, variable.dims[axis], input, output);
}

function chooseVariable(variable) {
  plane = { variable, shown: [...variables[variable].shown], at: variables[variable].sizes.map(() => 0) };
}

function showSelectors() {
  const variable = variables[plane.variable], { shown } = plane;
  const side = (title, n) => selector(title, variable.dims, shown[n], (axis) => {
    if (shown[1 - n] === axis) shown[1 - n] = shown[n];
    shown[n] = axis;
  });
  $("#selectors").replaceChildren(
    selector("Variable", variables.map((each) => each.name), plane.variable, chooseVariable),
    ...(shown.length > 1 ? [side("Rows", 0), side("Columns", 1)] : []),
    ...variable.dims.flatMap((_, axis) => (shown.includes(axis) ? [] : [slider(variable, axis)])),
  );
}

function select(anchor, cell) {
  picture.selection = [anchor, cell];
  say("#readout", picture.describe(cell));
  picture.draw();
}

async function runSelectionNext() {
  const spans = picture.spans.slice(2 - picture.plane.shown.length);
  const { sent } = await ask(`${id}/prioritize`, { plane: picture.plane, spans });
  if (sent) say("#readout", `Runs next: ${picture.where(picture.selection[1]).join(", ")}`);
}

function listen(canvas) {
  const cell = (event) => picture.cellAt(event.offsetX, event.offsetY);
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    select(cell(event), cell(event));
  };
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) select(picture.selection[0], cell(event));
    else say("#readout", picture.describe(cell(event)));
  };
  canvas.onpointerup = (event) => canvas.hasPointerCapture(event.pointerId) && runSelectionNext().catch(complain);
  canvas.onkeydown = (event) => {
    const [anchor, [row, column]] = picture.selection ?? [[0, 0], [0, 0]], move = MOVES[event.key];
    if (!move && event.key !== "Enter") return;
    event.preventDefault();
    const within = (value, count) => Math.min(Math.max(value, 0), count - 1);
    const [down, across] = move ?? [0, 0];
    const next = [within(row + (picture.rows.upwards ? -down : down), picture.height), within(column + across, picture.width)];
    select(event.shiftKey || !move ? anchor : next, next);
    if (!move) runSelectionNext().catch(complain);
  };
  const command = (name, next) => ask(`${id}/${name}`, {}).then(showStates).then(() => next && $(next).focus(), complain);
  $("#pause").onclick = () => command("pause", "#resume");
  $("#resume").onclick = () => command("resume", "#pause");
  $("#cancel").onclick = () => $("dialog").showModal();
  $("#confirm").onclick = () => command("cancel");
  window.onresize = () => picture.draw();
}

async function showJob() {
  say("#job h1", (document.title = `Job ${id}`));
  $("#job").hidden = false;
  variables = token && (await ask(`${id}/variables`, {}).catch(() => ({}))).variables;
  if (!variables) {
    $("#locked").hidden = false;
    return repeat(async () => showProgress(await ask(`${id}/progress`)));
  }
  $("#view").hidden = $("#buttons").hidden = false;
  chooseVariable(0);
  showSelectors();
  await showPlane();
  listen($("canvas"));
  repeat(showStates);
  repeat(showValues);
}

$("#list").hidden = Boolean(id);
id ? showJob().catch(complain) : repeat(showList);
