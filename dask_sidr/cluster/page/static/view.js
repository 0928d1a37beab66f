// Lets the user choose a plane of the result, keeps its picture up to date, and steers from it.

import { draw } from "./drawing.js";
import { Picture } from "./picture.js";
import { repeat } from "./requests.js";
import { $, element, say } from "./text.js";

// Previews take at most one part in this many of one thread while their job runs.
const PREVIEW_REST = 30;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], PageUp: [0, -10], PageDown: [0, 10] };

// The choice is kept in the address by the names of dimensions, so it outlasts a reload and a
// change of variable. `picture` is of the chosen plane, or null until that has been described.
export class View {
  constructor(about, job) {
    Object.assign(this, { about, job });
    this.refresh = repeat(() => this.fetchStates(), job.miss);
    this.refill = repeat(() => this.fetchValues());
    this.listen($("canvas"));
    (window.onhashchange = () => {
      this.choice = new URLSearchParams(location.hash.slice(1));
      this.choose({});
      this.showSelectors();
    })();
    window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => draw(this.picture);
  }

  choose(changes) {
    const { choice, about: { variables } } = this;
    for (const [name, value] of Object.entries(changes)) choice.set(name, value);
    const number = Math.max(variables.findIndex((each) => each.name === choice.get("variable")), 0), variable = variables[number];
    const sides = [choice.get("rows"), choice.get("columns")].filter((dim) => dim !== "").map((dim) => variable.dims.indexOf(dim));
    const shown = sides.length && !sides.includes(-1) && sides[0] !== sides[1] ? sides : variable.shown;
    const at = variable.dims.map((dim, a) => Math.min(Math.max(parseInt(choice.get(`at.${dim}`)) || 0, 0), variable.sizes[a] - 1));
    Object.assign(this, { variable, plane: { variable: number, shown, at }, picture: null, pointed: null });
    // Browsers limit how often an address may change, so a slider's drag changes it once.
    clearTimeout(this.saving);
    const save = () => (history.replaceState(null, "", location.search + (choice.size ? `#${choice}` : "")), this.job.moved());
    if (Date.now() - this.saved < 400) this.saving = setTimeout(save, 400);
    else save(), (this.saved = Date.now());
    for (const selector of ["#steered", "#lacking"]) say(selector, "");
    this.show();
    this.refresh();
  }

  show() {
    draw(this.picture);
    this.showSelection();
    for (const output of document.querySelectorAll("#selectors output")) {
      output.value = output.previousSibling.ariaValueText = this.picture?.at[output.dataset.axis] ?? "…";
    }
  }

  showSelection() {
    const { picture, pointed } = this, selected = picture?.selection;
    say("#readout", this.variable.sizes.includes(0) ? "This variable is empty." : !picture ? "Loading…" : pointed ? picture.describe(pointed) : "");
    $("#selection").hidden = $("#next").disabled = !selected;
    if (selected) Object.assign($("#selection").style, picture.outline());
  }

  async fetchStates() {
    const { plane, variable } = this;
    if (!plane) return;
    if (variable.sizes.includes(0)) return this.job.poll();
    const picture = this.picture ?? new Picture(variable, this.about.listed, plane, await this.job.ask("plane", { plane }));
    const news = await this.job.ask("states", { plane });
    this.job.hear(news.progress);
    say("#reason", news.reason);
    if (plane !== this.plane || picture.states === news.states) return;
    if (!this.picture || this.job.hasEnded()) this.refill();
    this.picture = Object.assign(picture, { states: news.states });
    this.show();
  }

  async fetchValues() {
    const { picture } = this;
    if (!picture) return;
    const reply = await this.job.ask("previews", { plane: picture.plane, seen: picture.seen }, 25000);
    if (picture !== this.picture) return;
    say("#lacking", reply.rows ? "" : "Some values cannot be fetched: no worker is there, or the result is gone.");
    if (!reply.rows) return;
    picture.add(reply);
    if (!reply.rows.length) return;
    this.show();
    return this.job.hasEnded() ? 0 : Math.max(1000 * reply.seconds * PREVIEW_REST, 300);
  }

  showSelectors() {
    const { variable: { dims, sizes }, plane } = this;
    const selector = (title, names, chosen, changes) => {
      const select = element("select", { name: title }, ...names.map((name) => element("option", {}, name)));
      select.selectedIndex = chosen;
      select.onchange = () => {
        this.choose(changes(select.selectedIndex));
        this.showSelectors();
        $("#selectors").elements[title].focus();
      };
      return element("label", {}, title, select);
    };
    const slider = (axis) => {
      const input = element("input", { type: "range", max: sizes[axis] - 1 }), output = element("output");
      input.value = plane.at[axis];
      input.oninput = () => this.choose({ [`at.${dims[axis]}`]: input.value });
      output.dataset.axis = axis;
      return element("label", {}, dims[axis], input, output);
    };
    const [rows, columns] = [plane.shown.at(-2) ?? dims.length, plane.shown.at(-1)], names = this.about.variables.map((each) => each.name);
    const sides = (rows, columns) => ({ rows: dims[rows] ?? "", columns: dims[columns] });
    const other = dims.findLastIndex((_, a) => a !== columns);
    $("#selectors").replaceChildren(
      selector("Variable", names, plane.variable, (n) => ({ variable: names[n] })),
      ...(dims.length < 2 ? [] : [
        selector("Rows", [...dims, "(none: a line)"], rows, (a) => sides(a, a !== columns ? columns : rows < dims.length ? rows : other)),
        selector("Columns", dims, columns, (a) => sides(a === rows ? columns : rows, a)),
      ]),
      ...dims.flatMap((_, axis) => (plane.shown.includes(axis) ? [] : [slider(axis)])),
    );
  }

  point(pixel, anchor) {
    this.pointed = pixel;
    if (anchor) this.picture.selection = [anchor, pixel];
    this.showSelection();
  }

  async runSelectionNext() {
    const { picture } = this;
    if (!picture?.selection || this.job.hasEnded()) return;
    const where = picture.where(...picture.corners()), box = picture.box().slice(2 - picture.plane.shown.length);
    say("#steered", "");
    const reply = await this.job.command("prioritize", { plane: picture.plane, box });
    if (reply && picture === this.picture) say("#steered", `${reply.blocks ? "Runs next" : "Nothing is left to run"}: ${where}`);
  }

  // A mouse steers as it lets go. A finger scrolls, and its tap only selects and reads.
  listen(canvas) {
    const pixel = (event) => this.picture.pixelAt(event.offsetY / canvas.clientHeight, event.offsetX / canvas.clientWidth);
    const isDragging = (event) => event.pointerType === "mouse" && canvas.hasPointerCapture(event.pointerId) && this.picture?.selection;
    canvas.onpointerdown = (event) => {
      if (event.pointerType !== "mouse" || event.button || !this.picture) return;
      canvas.setPointerCapture(event.pointerId);
      this.point(pixel(event), pixel(event));
    };
    canvas.onpointermove = (event) => {
      if (event.pointerType === "mouse" && this.picture) this.point(pixel(event), isDragging(event) && this.picture.selection[0]);
    };
    canvas.onpointerup = (event) => {
      if (isDragging(event)) this.runSelectionNext();
      else if (event.pointerType !== "mouse" && this.picture) this.point(pixel(event), pixel(event));
    };
    canvas.onkeydown = (event) => {
      const move = MOVES[event.key], { picture } = this;
      if (!picture || (!move && event.key !== "Enter")) return;
      event.preventDefault();
      const [anchor, last] = picture.selection ?? [picture.pixelAt(0, 0), picture.pixelAt(0, 0)];
      const next = picture.sides.map((side, i) => side.moved(last[i], move?.[i] ?? 0));
      this.point(next, event.shiftKey || !move ? anchor : next);
      if (!move) this.runSelectionNext();
    };
    $("#next").onclick = () => this.runSelectionNext();
  }
}
