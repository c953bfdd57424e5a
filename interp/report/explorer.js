"use strict";
// Users' text reaches the page through textContent alone.
const $ = (id) => document.getElementById(id);
const items = JSON.parse($("data").textContent);
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
let item, cells, cosines, chosen = 0;

function colour(share) {
  const at = share * (VIRIDIS.length - 1), below = Math.min(Math.floor(at), VIRIDIS.length - 2);
  return `rgb(${VIRIDIS[below].map((from, n) => Math.round(from + (VIRIDIS[below + 1][n] - from) * (at - below)))})`;
}

function place(element, [x0, y0, x1, y1]) {
  for (const [name, value] of Object.entries({x: x0, y: y0, width: x1 - x0, height: y1 - y0})) {
    element.setAttribute(name, value);
  }
  return element;
}

const rectangle = (box) => place(document.createElementNS($("view").namespaceURI, "rect"), box);
const area = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);
const named = (n) => `region ${n}` + (item.names[n] ? ` (${item.names[n]})` : "");

function paint() {
  const layer = item.layers[$("layer").value], steps = atob(layer.steps);
  cosines = cells.map((_, n) => {
    const row = Math.max(n, chosen), column = Math.min(n, chosen);
    return layer.low + (1 - layer.low) * steps.charCodeAt(row * (row + 1) / 2 + column) / 255;
  });
  const low = Math.min(...cosines, 1 - 1e-6);
  cells.forEach((cell, n) => {
    cell.setAttribute("fill", colour((cosines[n] - low) / (1 - low)));
    cell.dataset.cosine = cosines[n];
  });
  place($("chosen"), item.regions[chosen]);
  $("regions").setAttribute("fill-opacity", $("opacity").value);
  $("tokens").style.display = $("grid").checked ? "" : "none";
  $("layer-name").textContent = layer.name;
  $("low").textContent = low.toFixed(2);
  $("hovered").textContent = "\u00a0";
  $("reference").textContent = `Compared with ${named(chosen)}`;
}

function show() {
  item = items[$("image").value];
  chosen = Math.min(chosen, item.regions.length - 1);
  $("view").setAttribute("viewBox", `0 0 ${item.size.join(" ")}`);
  place($("picture"), [0, 0, ...item.size]).setAttribute("href", `data:image/jpeg;base64,${item.jpeg}`);
  cells = item.regions.map(rectangle);
  cells.forEach((cell, n) => {
    cell.dataset.region = n;
    cell.onclick = () => { chosen = n; paint(); };
    cell.onmousemove = () => { $("hovered").textContent = `${cosines[n].toFixed(2)} with ${named(n)}`; };
  });
  // Small regions lie on top, so that each can be clicked.
  const order = [...cells.keys()].sort((a, b) => area(item.regions[b]) - area(item.regions[a]));
  $("regions").replaceChildren(...order.map((n) => cells[n]));
  $("tokens").replaceChildren(...item.tokens.map(rectangle));
  $("grid").disabled = !item.tokens.length;
  $("layer").max = item.layers.length - 1;
  $("text").textContent = item.text;
  $("note").textContent = item.note;
  paint();
}

items.forEach((own, n) => $("image").add(new Option(own.id, n)));
$("scale").style.background = `linear-gradient(to right, ${VIRIDIS.map((rgb) => `rgb(${rgb})`)})`;
$("image").onchange = show;
for (const id of ["layer", "opacity", "grid"]) $(id).oninput = paint;
$("view").onkeydown = (event) => {
  const step = {ArrowRight: 1, ArrowLeft: -1}[event.key];
  if (step) { chosen = (chosen + step + cells.length) % cells.length; paint(); }
};
chosen = items[0].regions.length >> 1;
show();
