// The viewer of review.html. review.py defines `cases` and writes the script of each, which calls receiveCase.
// Names are inserted only as text nodes.
const CONTOUR_PIXELS = 2;
const getElement = (selector) => document.querySelector(selector);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const clamp = (index, size) => Math.min(Math.max(index, 0), size - 1);
const formatVolume = (ml) => `${ml > 0 && ml < 1 ? ml.toPrecision(2) : ml.toFixed(1)} mL`;

const [caseList, windowList, contoursToggle, zoomSlider] = ["#cases", "#windows", "#contours", "#zoom"].map(getElement);
const hiddenLabels = new Set();
let scan; // The displayed case.
let cursor; // The voxel in which the three planes intersect.

const views = [...document.querySelectorAll("figure")].map((figure) => ({
  figure,
  canvas: figure.querySelector("canvas"),
  slider: figure.querySelector("input"),
}));

function loadCase() {
  const summary = cases[caseList.selectedIndex];
  getElement("main").ariaBusy = true; // Hides the previous patient.
  getElement("h1").textContent = summary.case;
  getElement("#message").textContent = [summary.doubtful && "Low confidence.", summary.note].filter(Boolean).join(" ");
  const script = createElement("script", { src: encodeURIComponent(summary.file) });
  script.onload = () => script.remove();
  script.onerror = () => (getElement("#message").textContent = `${summary.file} is missing. Keep it beside this page.`);
  document.head.append(script);
}

async function decodeBytes(base64) {
  const text = atob(base64); // Hospitals' browsers may predate Uint8Array.fromBase64.
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const compressed = new Blob([bytes]).stream();
  return new Uint8Array(await new Response(compressed.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer());
}

async function receiveCase(content) {
  content.labels = await decodeBytes(content.labels);
  content.windows = [];
  for (const channel of content.channels) {
    channel.voxels = await decodeBytes(channel.voxels);
    content.windows.push(...channel.windows.map((window) => ({ ...window, voxels: channel.voxels })));
  }
  if (content.case !== cases[caseList.selectedIndex].case) return; // Another case was selected in the meantime.
  scan = content;
  const selectedWindow = windowList.value;
  windowList.replaceChildren(...scan.windows.map(({ name }) => new Option(name, name, false, name === selectedWindow)));
  getElement("#resolution").textContent = scan.resolution;
  views.forEach((view, index) => {
    Object.assign(view, scan.planes[index]);
    view.slider.max = scan.shape[view.axes[0]] - 1;
    for (const [edge, mark] of Object.entries(view.marks)) view.figure.querySelector(`.${edge}`).textContent = mark;
  });
  showLegend();
  getElement("main").ariaBusy = false;
  const [largest] = scan.legend.filter(({ center }) => center).sort((first, second) => second.ml - first.ml);
  moveCursor(largest?.center ?? scan.shape.map((size) => size >> 1));
}

function showLegend() {
  const items = scan.legend.filter(({ ml }) => ml).map(({ name, value, color, ml, center }) => {
    const toggle = createElement("input", { type: "checkbox", checked: !hiddenLabels.has(value), ariaLabel: name });
    toggle.style.color = color;
    toggle.onchange = () => {
      hiddenLabels[toggle.checked ? "delete" : "add"](value);
      drawViews();
    };
    const button = createElement("button", { textContent: name, disabled: !center, onclick: () => moveCursor(center) });
    const item = createElement("li");
    item.append(toggle, button, createElement("span", { textContent: formatVolume(ml) }));
    return item;
  });
  const absentNames = scan.legend.filter(({ ml }) => !ml).map(({ name }) => name);
  getElement("#legend").replaceChildren(...items);
  getElement("#regions").textContent = scan.regions.map(({ name, ml }) => `${name}: ${formatVolume(ml)}`).join(" · ");
  getElement("#absent").textContent = absentNames.length ? `Not predicted: ${absentNames.join(", ")}` : "";
}

// Zoomed views follow the cursor, except `fixedView`, which must not move under the pointer.
function moveCursor(voxel, fixedView) {
  cursor = voxel.map((index, axis) => clamp(index, scan.shape[axis]));
  for (const view of views) if (view !== fixedView) view.focus = cursor;
  drawViews();
}

function drawViews() {
  if (scan) views.forEach(drawView);
}

function drawView(view) {
  const { canvas, figure, slider, axes: [sliceAxis, rowAxis, columnAxis] } = view;
  const [width, height] = [scan.shape[columnAxis], scan.shape[rowAxis]];
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  view.transform = computeTransform(view, width, height);
  slider.value = cursor[sliceAxis];
  figure.querySelector("output").value = `${cursor[sliceAxis] + 1} / ${scan.shape[sliceAxis]}`;

  const context = canvas.getContext("2d");
  context.setTransform(view.transform);
  context.drawImage(renderSlice(extractSlice(scan.windows[windowList.selectedIndex].voxels, view), width), 0, 0);
  if (!contoursToggle.checked) return;
  const { a, b, d } = view.transform;
  const [lineX, lineY] = [Math.hypot(a, b), Math.abs(d)].map((scale) => (CONTOUR_PIXELS * devicePixelRatio) / scale);
  context.fillStyle = "#7ab8ff50";
  context.fillRect(cursor[columnAxis] + 0.5 - lineX / 4, 0, lineX / 2, height);
  context.fillRect(0, cursor[rowAxis] + 0.5 - lineY / 4, width, lineY / 2);
  drawContours(context, extractSlice(scan.labels, view), width, lineX, lineY);
}

// Return the matrix from (column, row) to canvas pixels. `view.matrix` maps them to millimeters.
function computeTransform({ canvas, focus, axes, matrix: [a, b, c, d] }, width, height) {
  const zoom = zoomSlider.valueAsNumber;
  const fit = Math.min(canvas.width / (a * width), canvas.height / (Math.abs(b) * width + Math.abs(d) * height));
  const getCenter = (size, axis) => size / 2 / zoom + (focus[axis] + 0.5) * (1 - 1 / zoom);
  return new DOMMatrix()
    .translate(canvas.width / 2, canvas.height / 2)
    .scale(fit * zoom)
    .multiply(new DOMMatrix([a, b, c, d, 0, 0]))
    .translate(-getCenter(width, axes[2]), -getCenter(height, axes[1]));
}

function getOffset([plane, row, column]) {
  return (plane * scan.shape[1] + row) * scan.shape[2] + column;
}

function extractSlice(voxels, { axes }) {
  const [sliceStride, rowStride, columnStride] = axes.map((axis) => getOffset([0, 0, 0].with(axis, 1)));
  const [width, height] = [scan.shape[axes[2]], scan.shape[axes[1]]];
  const start = cursor[axes[0]] * sliceStride;
  return new Uint8Array(width * height).map(
    (_, index) => voxels[start + Math.floor(index / width) * rowStride + (index % width) * columnStride],
  );
}

function renderSlice(pixels, width) {
  const { grays } = scan.windows[windowList.selectedIndex];
  const image = new ImageData(width, pixels.length / width);
  const rgba = new Uint32Array(image.data.buffer);
  pixels.forEach((value, index) => (rgba[index] = 0xff000000 | (grays[value] * 0x010101)));
  const canvas = createElement("canvas", { width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Each contour is drawn inside its label, so that adjacent labels both show theirs.
function drawContours(context, labels, width, lineX, lineY) {
  const visible = scan.legend.filter(({ value }) => !hiddenLabels.has(value));
  const colors = new Map(visible.map(({ value, color }) => [value, color]));
  let currentValue;
  labels.forEach((value, index) => {
    if (!colors.has(value)) return;
    if (value !== currentValue) context.fillStyle = colors.get((currentValue = value));
    const [x, y] = [index % width, Math.floor(index / width)];
    if (x === 0 || labels[index - 1] !== value) context.fillRect(x, y, lineX, 1);
    if (x === width - 1 || labels[index + 1] !== value) context.fillRect(x + 1, y, -lineX, 1);
    if (labels[index - width] !== value) context.fillRect(x, y, 1, lineY);
    if (labels[index + width] !== value) context.fillRect(x, y + 1, 1, -lineY);
  });
}

function getPointerVoxel({ transform, axes }, { offsetX, offsetY }) {
  const { x, y } = transform.inverse().transformPoint({ x: offsetX * devicePixelRatio, y: offsetY * devicePixelRatio });
  return cursor.with(axes[1], Math.floor(y)).with(axes[2], Math.floor(x));
}

for (const view of views) {
  const { canvas, slider, figure } = view;
  const scrollTo = (index) => moveCursor(cursor.with(view.axes[0], index), view);
  slider.oninput = () => scrollTo(slider.valueAsNumber);
  canvas.onwheel = (event) => {
    event.preventDefault();
    slider.focus(); // The focused slider handles the arrow and page keys.
    scrollTo(cursor[view.axes[0]] - Math.sign(event.deltaY));
  };
  canvas.onclick = () => slider.focus();
  canvas.onpointerdown = canvas.onpointermove = (event) => {
    const voxel = getPointerVoxel(view, event);
    if (event.buttons === 1) moveCursor(voxel, view);
    const isInside = voxel.every((index, axis) => index === clamp(index, scan.shape[axis]));
    const label = scan.legend.find(({ value }) => isInside && value === scan.labels[getOffset(voxel)]);
    figure.querySelector("samp").textContent = label?.name ?? "";
  };
  canvas.onpointerleave = () => (figure.querySelector("samp").textContent = "");
}

document.onkeydown = (event) => {
  const key = event.ctrlKey || event.metaKey || event.altKey ? "" : event.key.toLowerCase();
  if (key === "c") contoursToggle.click();
  else if (key === "n" || key === "p") {
    caseList.selectedIndex = clamp(caseList.selectedIndex + (key === "n" ? 1 : -1), cases.length);
    loadCase();
  } else return;
  event.preventDefault(); // A focused list would search for the letter.
};
windowList.onchange = contoursToggle.onchange = window.onresize = drawViews;
zoomSlider.oninput = () => scan && moveCursor(cursor);
caseList.onchange = loadCase;
for (const { case: id, confidence, doubtful } of cases) {
  const text = `${confidence.toFixed(2)}  ${id}`;
  caseList.append(createElement("option", { text, title: id, className: doubtful ? "doubtful" : "" }));
}
caseList.selectedIndex = 0;
loadCase();
