// Draws the report's charts from a list with the JSON of each run, which chart_data.h describes.
// Dygraphs draws the curves, and a heat map is a canvas with one pixel for each cell.
"use strict";

const runs = JSON.parse(document.getElementById("chart-data").textContent);

const withValidation = (metric) => ({ [metric]: "Training", [`val_${metric}`]: "Validation" });
const CHARTS = [
  { title: "Loss", labels: withValidation("loss") },
  { title: "Reward accuracy", labels: withValidation("reward_accuracy") },
  { title: "Reward margin", labels: withValidation("reward_margin") },
  {
    title: "Reward",
    labels: {
      chosen_reward: "Chosen",
      rejected_reward: "Rejected",
      val_chosen_reward: "Chosen in validation",
      val_rejected_reward: "Rejected in validation",
    },
  },
  { title: "Auxiliary loss", labels: { aux_loss: "" } },
  { title: "Throughput (tokens/s)", labels: { tokens_per_s: "" } },
  { title: "Gradient norm", labels: { grad_norm: "" } },
  { title: "Learning rate", labels: { lr: "" } },
];
const CURVE_COLOURS = [
  ...["#2166ac", "#c9570d", "#1b8a5a", "#8e44ad"],
  ...["#c2185b", "#00838f", "#8a6d00", "#59636e"],
];
const BLUE = [33, 102, 172], WHITE = [247, 247, 247], RED = [178, 24, 43];
const WIDEST_LOAD = 8;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const stepsOf = ([first, last]) => (first === last ? `Step ${first}` : `Steps ${first}–${last}`);

function formatNumber(value) {
  const rounded = Number(value.toPrecision(4));
  if (rounded !== 0 && Math.abs(rounded) < 1e-4) return rounded.toExponential();
  return rounded.toLocaleString("en", { maximumSignificantDigits: 4 });
}

function formatTick(value) {
  if (value < 1e3) return formatNumber(value);
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

const curveColour = (index) => CURVE_COLOURS[index % CURVE_COLOURS.length];

// A chart has a title and curves, each with a label, a colour and windows. One run's related
// metrics share a chart. Several runs share one for each metric, and each run keeps its colour.
function chartsOfOneRun({ title, labels }) {
  const curves = Object.entries(labels).map(([metric, label], index) => {
    return { label, colour: curveColour(index), windows: runs[0].curves[metric] };
  });
  return [{ title, curves }];
}

function chartsOfAllRuns({ title, labels }) {
  const names = document.querySelector(".runs").querySelectorAll("th");
  return Object.entries(labels).map(([metric, label]) => ({
    title: label ? `${title}: ${label.toLowerCase()}` : title,
    curves: runs.map(({ curves }, index) => ({
      label: names[index].textContent,
      colour: curveColour(index),
      windows: curves[metric],
    })),
  }));
}

// Dygraphs takes one table for all curves, [points, 1 + curves], with null where a curve has no
// value. A window is drawn at its middle step.
function tableOf(curves) {
  const rows = new Map();
  curves.forEach(({ windows }, index) => {
    for (const [first, last, mean] of windows) {
      const step = (first + last) / 2;
      if (!rows.has(step)) rows.set(step, [step, ...curves.map(() => null)]);
      rows.get(step)[1 + index] = mean;
    }
  });
  return [...rows.values()].sort((a, b) => a[0] - b[0]);
}

// Above a chart stand the names of its curves or, while the pointer is over it, each curve's window
// nearest to the pointer. A sparse curve, such as the validation loss, thus always has a value.
function readoutAt(step, curves) {
  const readout = document.createDocumentFragment();
  const distance = ([first, last]) => Math.abs((first + last) / 2 - step);
  for (const { label, colour, windows } of curves) {
    const entry = element("span", {}, label);
    entry.style.color = colour;
    if (step !== undefined) {
      const nearest = windows.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      entry.append(` ${formatNumber(nearest[2])} (${stepsOf(nearest).toLowerCase()})`);
    }
    readout.append(entry);
  }
  return readout;
}

function drawCurves(title, curves) {
  const readout = element("div", { className: "readout" });
  const chart = element("div", { className: "chart" });
  const figure = element("figure", {}, element("figcaption", {}, title), readout, chart);
  document.getElementById("curves").append(figure);
  // Dygraphs is given numbers for names, so that no text of the user's reaches it. Points are
  // marked where there are so few that the line between them is only a guide.
  const series = curves.map(({ windows }, i) => [`#${i}`, { drawPoints: windows.length <= 40 }]);
  const steps = Math.max(...runs.map((run) => run.steps), 1);
  new Dygraph(chart, tableOf(curves), {
    labels: ["step", ...series.map(([name]) => name)],
    series: Object.fromEntries(series),
    colors: curves.map(({ colour }) => colour),
    strokeWidth: 1.5,
    pointSize: 2.5,
    connectSeparatedPoints: true,
    includeZero: !/loss/i.test(title),
    dateWindow: [0, 1.02 * steps], // The margin keeps the last point whole.
    rightGap: 20,
    gridLineColor: "#d0d5db",
    axisLineColor: "#d0d5db",
    axisLabelFontSize: 11,
    axes: {
      x: {
        drawGrid: false,
        axisLabelWidth: 40,
        axisLabelFormatter: (step) => (Number.isInteger(step) ? formatTick(step) : ""),
      },
      y: { axisLabelFormatter: formatTick, axisLabelWidth: 52 },
    },
    legend: "always",
    labelsDiv: readout,
    legendFormatter: ({ x }) => readoutAt(x, curves),
  });
}

// A load is coloured by its logarithm, so that half and twice the mean are equally strong:
//   level = clamp(log(load) / log(WIDEST_LOAD), -1, 1), from blue through white to red.
function colourOf(load) {
  const level = clamp(Math.log(load) / Math.log(WIDEST_LOAD), -1, 1);
  const extreme = level < 0 ? BLUE : RED;
  return WHITE.map((white, channel) => white + (extreme[channel] - white) * Math.abs(level));
}

const tooltip = document.body.appendChild(element("div", { id: "tooltip", hidden: true }));

function showTooltip(text, { clientX, clientY }) {
  Object.assign(tooltip, { textContent: text, hidden: false });
  const furthest = document.documentElement.clientWidth - tooltip.offsetWidth;
  tooltip.style.left = `${clamp(clientX + 12, 0, furthest)}px`;
  tooltip.style.top = `${clientY - 32}px`;
}

// `cellAt(column, row)` gives a cell's load and its place in words, or nothing for an empty cell.
function heatMap({ label, columns, rows, height, cellAt }) {
  const canvas = element("canvas", { className: "heat-map", width: columns, height: rows });
  Object.assign(canvas, { role: "img", ariaLabel: label });
  canvas.style.height = `${height}px`;
  const image = new ImageData(columns, rows); // [rows, columns, RGBA]
  for (let row = 0; row < rows; ++row) {
    for (let column = 0; column < columns; ++column) {
      const cell = cellAt(column, row);
      if (cell) image.data.set([...colourOf(cell.load), 255], 4 * (row * columns + column));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);

  canvas.addEventListener("mousemove", (event) => {
    const indexAt = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
    const cell = cellAt(
      indexAt(event.offsetX / canvas.clientWidth, columns),
      indexAt(event.offsetY / canvas.clientHeight, rows),
    );
    if (cell?.place) showTooltip(`${cell.place}: ${cell.load.toFixed(2)}×`, event);
  });
  canvas.addEventListener("mouseleave", () => (tooltip.hidden = true));
  return canvas;
}

const ends = (...texts) =>
  element("div", { className: "ends" }, ...texts.map((text) => element("span", {}, text)));

function drawColourScale() {
  const cellAt = (column) => ({ load: WIDEST_LOAD ** (column / 32 - 1) });
  document.getElementById("colour-scale").append(
    heatMap({ label: "The colours of loads", columns: 65, rows: 1, height: 12, cellAt }),
    ends(`1/${WIDEST_LOAD} or less`, "balanced", `${WIDEST_LOAD}× or more`),
  );
}

function drawOverview(layers) {
  const figure = document.getElementById("overview");
  const caption = figure.querySelector("figcaption");
  caption.append(`, with layer ${layers[0].layer} at the top`);
  const cellAt = (column, row) => {
    const { layer, busiest } = layers[row], steps = busiest[column];
    return steps && { load: steps[2] / 100, place: `${stepsOf(steps)}, layer ${layer}` };
  };
  const first = layers[0].busiest[0][0], last = layers[0].busiest.at(-1)[1];
  figure.append(
    heatMap({
      label: caption.textContent,
      columns: Math.max(...layers.map(({ busiest }) => busiest.length)),
      rows: layers.length,
      height: clamp(8 * layers.length, 48, 488),
      cellAt,
    }),
    ends(...new Set([`Step ${first}`, `Step ${last}`])),
  );
}

function drawLayer({ layer, experts: windows }) {
  const rows = windows[0][2].length;
  const cellAt = (column, expert) => ({
    load: windows[column][2][expert] / 100,
    place: `${stepsOf(windows[column])}, expert ${expert}`,
  });
  const label = `The load of each expert in layer ${layer}`;
  const height = clamp(4 * rows, 64, 256);
  const map = heatMap({ label, columns: windows.length, rows, height, cellAt });
  document.querySelector(`#layer-${layer} figcaption`).after(map);
}

for (const table of document.querySelectorAll(".runs")) {
  table.querySelectorAll("th").forEach((name, index) => (name.style.color = curveColour(index)));
}
const charts = CHARTS.flatMap(runs.length > 1 ? chartsOfAllRuns : chartsOfOneRun);
for (const { title, curves } of charts) {
  const logged = curves.filter(({ windows }) => windows);
  // A dense model logs an auxiliary loss of 0.
  const isAllZero = logged.every(({ windows }) => windows.every(([, , mean]) => mean === 0));
  if (!isAllZero) drawCurves(title, logged);
}
const { layers } = runs[0];
if (layers.length > 0) {
  drawColourScale();
  drawOverview(layers);
  layers.forEach(drawLayer);
}
