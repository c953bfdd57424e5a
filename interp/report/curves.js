"use strict";
// Reading a figure's curves at any step. Users' text reaches the page through textContent alone.

/** With three significant digits at least, as in the tables. */
function significant(value) {
  return value !== 0 && Math.abs(value) < 0.1 ? value.toPrecision(3) : value.toFixed(3);
}

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), {textContent: text});
}

const distinct = (values) => [...new Set(values)];

function leastBy(items, cost) {
  return items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
}

function withInterval(point) {
  if (!point) return "";
  const hasInterval = point.low !== null && point.high !== null;
  const interval = hasInterval ? ` (${significant(point.low)} to ${significant(point.high)})` : "";
  return significant(point.value) + interval;
}

function tableRow(heading, cells, tag) {
  const row = element("tr");
  row.append(element("th", heading), ...cells.map((text) => element(tag, text)));
  return row;
}

function mark({x, top, bottom}) {
  const line = Object.assign(element("div"), {className: "mark"});
  line.style.cssText = `left: ${100 * x}%; top: ${100 * top}%; height: ${100 * (bottom - top)}%`;
  return line;
}

function makeReadable(reader) {
  const {columns, data} = JSON.parse(reader.querySelector("script").textContent);
  const points = data.map((row) => Object.fromEntries(columns.map((name, n) => [name, row[n]])));
  const steps = distinct(points.map((point) => point.step));
  const plot = reader.closest("figure").querySelector(".plot");
  const picture = plot.querySelector("img");
  const slider = reader.querySelector("input");

  function show() {
    const step = steps[slider.value];
    const here = points.filter((point) => point.step === step);
    const panels = distinct(here.map((point) => point.panel));
    const curves = distinct(here.map((point) => point.curve));
    const cell = (curve, panel) => withInterval(here.find((p) => p.curve === curve && p.panel === panel));
    // The longer side runs down the page.
    const rows = panels.length > curves.length
      ? [tableRow("", curves, "th"), ...panels.map((p) => tableRow(p, curves.map((c) => cell(c, p)), "td"))]
      : [tableRow("", panels, "th"), ...curves.map((c) => tableRow(c, panels.map((p) => cell(c, p)), "td"))];
    reader.querySelector("table").replaceChildren(...rows);
    reader.querySelector(".step").textContent = step;
    slider.ariaValueText = step;
    plot.replaceChildren(picture, ...panels.map((panel) => mark(here.find((p) => p.panel === panel))));
  }

  function followPointer(event) {
    const frame = picture.getBoundingClientRect();
    const x = (event.clientX - frame.left) / frame.width;
    const y = (event.clientY - frame.top) / frame.height;
    const inRow = points.filter((point) => point.top <= y && y <= point.bottom);
    if (!inRow.length) return;
    slider.value = steps.indexOf(leastBy(inRow, (point) => Math.abs(point.x - x)).step);
    show();
  }

  reader.querySelector(".along").textContent = points[0].along;
  slider.max = steps.length - 1;
  slider.value = slider.max;
  slider.addEventListener("input", show);
  plot.addEventListener("pointermove", followPointer);
  plot.addEventListener("pointerdown", followPointer);
  window.addEventListener("pageshow", show);
  show();
}

document.querySelectorAll(".reader").forEach(makeReadable);
