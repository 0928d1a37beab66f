// Draws one plane of a result as a map or a line. A cell is a sample, by row and by column.

const MARGIN = { left: 104, right: 112, top: 24, bottom: 48 };
const INK = "#1c2430";
// By a block's state: waiting, running, final.
const BLANKS = [[223, 227, 232], [255, 159, 28], [255, 255, 255]];
const RAMP = [[38, 24, 95], [42, 92, 160], [34, 158, 150], [130, 205, 100], [246, 238, 120]];

function colour(share) {
  const place = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1);
  const low = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[low].map((value, i) => value + (RAMP[low + 1][i] - value) * (place - low));
}

export const short = (value) => String(Number(value.toPrecision(4)));

// For each block along an axis, its first sample and how many it has.
function runsOf(blocks) {
  const runs = [];
  blocks.forEach((block, sample) => ((runs[block] ??= { first: sample, count: 0 }).count += 1));
  return runs;
}

export class Picture {
  constructor(canvas, variable, shown, description) {
    const sides = shown.map((a) => ({ name: variable.dims[a], ...description.axes[a] }));
    while (sides.length < 2) sides.unshift({ name: "", labels: [""], blocks: [0] });
    [this.rows, this.columns] = sides.map((side) => ({ ...side, runs: runsOf(side.blocks) }));
    Object.assign(this, { canvas, variable, isLine: shown.length < 2, numbers: description.numbers });
    this.transposed = shown[0] > shown[1];
    this.width = this.columns.labels.length;
    this.height = this.rows.labels.length;
    this.values = new Float64Array(this.width * this.height).fill(NaN);
    this.places = new Map(this.numbers.map((number, place) => [number, place]));
    this.states = "";
    this.filled = new Set();
    this.selection = null;
  }

  lacking() {
    return this.numbers.filter((number, place) => this.states[place] === "2" && !this.filled.has(number));
  }

  fill(number, values) {
    const place = this.places.get(number), across = this.columns.runs.length;
    const rows = this.rows.runs[Math.floor(place / across)], columns = this.columns.runs[place % across];
    values.forEach((value, i) => {
      const row = this.transposed ? i % rows.count : Math.floor(i / columns.count);
      const column = this.transposed ? Math.floor(i / rows.count) : i % columns.count;
      this.values[(rows.first + row) * this.width + columns.first + column] = value ?? NaN;
    });
    this.filled.add(number);
  }

  stateAt(row, column) {
    return Number(this.states[this.rows.blocks[row] * this.columns.runs.length + this.columns.blocks[column]] ?? 0);
  }

  where([row, column]) {
    const sides = [[this.rows, row], [this.columns, column]].filter(([side]) => side.name);
    return sides.map(([side, i]) => `${side.name} ${side.labels[i]}`);
  }

  describe([row, column]) {
    const value = this.values[row * this.width + column];
    const what = Number.isNaN(value) ? ["waiting", "running", "final"][this.stateAt(row, column)] : short(value);
    return [...this.where([row, column]), what].join(", ");
  }

  get frame() {
    const { clientWidth, clientHeight } = this.canvas;
    const width = clientWidth - MARGIN.left - MARGIN.right, height = clientHeight - MARGIN.top - MARGIN.bottom;
    return { x: MARGIN.left, y: MARGIN.top, width, height };
  }

  // Rows are stored in the order of their labels, and drawn with the larger label on top.
  fromTop(row) {
    return this.rows.upwards ? this.height - 1 - row : row;
  }

  cellAt(x, y) {
    const frame = this.frame;
    const sample = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const row = this.fromTop(sample((y - frame.y) / frame.height, this.height));
    return [row, sample((x - frame.x) / frame.width, this.width)];
  }

  draw() {
    const { canvas, frame } = this, scale = window.devicePixelRatio;
    [canvas.width, canvas.height] = [canvas.clientWidth * scale, canvas.clientHeight * scale];
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle", imageSmoothingEnabled: false });
    let [low, high] = [Infinity, -Infinity];
    for (const value of this.values) if (!Number.isNaN(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    const share = (value) => (high > low ? (value - low) / (high - low) : 0.5);
    this.drawCells(pen, frame, share);
    this.drawBlockEdges(pen, frame);
    if (this.isLine) this.drawLine(pen, frame, share);
    else this.drawColourBar(pen, frame);
    this.drawAxes(pen, frame, low, high);
    this.drawSelection(pen, frame);
  }

  drawCells(pen, frame, share) {
    const image = new ImageData(this.width, this.height);
    this.values.forEach((value, i) => {
      const row = Math.floor(i / this.width), column = i % this.width;
      const blank = this.isLine || Number.isNaN(value);
      const rgb = blank ? BLANKS[this.stateAt(row, column)] : colour(share(value));
      image.data.set([...rgb, 255], 4 * (this.fromTop(row) * this.width + column));
    });
    const cells = new OffscreenCanvas(this.width, this.height);
    cells.getContext("2d").putImageData(image, 0, 0);
    pen.drawImage(cells, frame.x, frame.y, frame.width, frame.height);
  }

  drawBlockEdges(pen, frame) {
    pen.fillStyle = "#ffffff90";
    const few = (runs) => (runs.length <= 60 ? runs.slice(1) : []);
    for (const { first } of few(this.columns.runs)) {
      pen.fillRect(frame.x + (first / this.width) * frame.width, frame.y, 1, frame.height);
    }
    for (const { first } of few(this.rows.runs)) {
      const share = (this.rows.upwards ? this.height - first : first) / this.height;
      pen.fillRect(frame.x, frame.y + share * frame.height, frame.width, 1);
    }
  }

  drawLine(pen, frame, share) {
    pen.strokeStyle = pen.fillStyle = "#1560bd";
    pen.beginPath();
    this.values.forEach((value, i) => {
      if (Number.isNaN(value)) return;
      const x = frame.x + ((i + 0.5) / this.width) * frame.width, y = frame.y + (1 - share(value)) * frame.height;
      Number.isNaN(this.values[i - 1] ?? NaN) ? pen.moveTo(x, y) : pen.lineTo(x, y);
      pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    });
    pen.stroke();
  }

  drawColourBar(pen, frame) {
    const ramp = pen.createLinearGradient(0, frame.y + frame.height, 0, frame.y);
    RAMP.forEach((rgb, i) => ramp.addColorStop(i / (RAMP.length - 1), `rgb(${rgb})`));
    pen.fillStyle = ramp;
    pen.fillRect(frame.x + frame.width + 16, frame.y, 16, frame.height);
  }

  drawAxes(pen, frame, low, high) {
    const write = (text, x, y, textAlign, room) => Object.assign(pen, { textAlign }).fillText(text, x, y, room);
    const ticks = (count, most) => {
      const step = Math.ceil(count / most), first = Math.floor(((count - 1) % step) / 2);
      return Array.from({ length: Math.ceil((count - first) / step) }, (_, i) => first + i * step);
    };
    const bottom = frame.y + frame.height, right = frame.x + frame.width;
    pen.strokeStyle = pen.fillStyle = INK;
    pen.strokeRect(frame.x, frame.y, frame.width, frame.height);
    for (const i of ticks(this.width, Math.max(Math.floor(frame.width / 120), 1))) {
      const x = frame.x + ((i + 0.5) / this.width) * frame.width;
      pen.fillRect(x, bottom, 1, 5);
      write(this.columns.labels[i], x, bottom + 14, "center", 116);
    }
    for (const i of this.isLine ? [] : ticks(this.height, 7)) {
      const y = frame.y + ((this.fromTop(i) + 0.5) / this.height) * frame.height;
      pen.fillRect(frame.x - 5, y, 5, 1);
      write(this.rows.labels[i], frame.x - 8, y, "right", MARGIN.left - 10);
    }
    for (const share of low > high ? [] : low === high ? [0.5] : [0, 0.25, 0.5, 0.75, 1]) {
      const [x, side] = this.isLine ? [frame.x - 8, "right"] : [right + 38, "left"];
      write(short(low + share * (high - low)), x, bottom - share * frame.height, side, 72);
    }
    write(this.columns.name, frame.x + frame.width / 2, bottom + 36, "center", frame.width);
    write(this.variable.title, frame.x + frame.width / 2, 10, "center", frame.width);
    write(this.isLine ? this.variable.units : this.rows.name, frame.x - 8, 8, "right", MARGIN.left - 10);
    if (!this.isLine) write(this.variable.units, right + 16, 8, "left", MARGIN.right - 18);
  }

  // The first and last sample of the selection, for the rows and for the columns.
  get spans() {
    const [a, b] = this.selection;
    return [0, 1].map((side) => [Math.min(a[side], b[side]), Math.max(a[side], b[side])]);
  }

  drawSelection(pen, frame) {
    if (!this.selection) return;
    const [rows, [left, right]] = this.spans, top = Math.min(...rows.map((row) => this.fromTop(row)));
    const [wide, tall] = [frame.width / this.width, frame.height / this.height];
    Object.assign(pen, { strokeStyle: "#d7263d", lineWidth: 2 });
    pen.strokeRect(frame.x + left * wide, frame.y + top * tall, (right - left + 1) * wide, (rows[1] - rows[0] + 1) * tall);
  }
}
