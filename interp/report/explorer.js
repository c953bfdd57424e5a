// The explorer. Its data are described in interp/results/views.py, and it uses curves.js.
const $ = (id) => document.getElementById(id);
const GROUPS = JSON.parse($("examples").textContent);
const VIRIDIS = [
  [68, 1, 84], [71, 45, 123], [59, 82, 139], [44, 114, 142], [33, 145, 140],
  [40, 174, 128], [94, 201, 98], [173, 220, 48], [253, 231, 37],
];
const OFF_SCALE = "rgb(200, 200, 200)";
const SVG = "http://www.w3.org/2000/svg";
let panels = [];
let cursor = 0;
let reference = 0;

function colour(share) {
  const at = share * (VIRIDIS.length - 1);
  const below = Math.min(Math.floor(at), VIRIDIS.length - 2);
  const mixed = VIRIDIS[below].map((from, n) => from + (VIRIDIS[below + 1][n] - from) * (at - below));
  return `rgb(${mixed.map(Math.round).join(", ")})`;
}

const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

/** One example in one view. */
class Panel {
  constructor(example, view) {
    this.view = view;
    this.places = view.places;
    this.root = $("panel").content.firstElementChild.cloneNode(true);
    this.allValues = view.values && new Float32Array(bytesOf(view.values).buffer);
    this.part("h3").textContent = example.condition ? `${example.id} (${example.condition})` : example.id;
    this.part("pre").textContent = example.text;
    const offScale = this.places.begins_at_0 && !view.is_probability;
    this.part(".note").textContent = view.note + (offScale ? " The first token is grey, being off the scale." : "");
    this.nOffScale = offScale ? 1 : 0;
    this.showPicture(example.picture);
    this.cells = this.places.paths ? this.drawShapes() : this.writeTokens();
    this.cells.forEach((cell, place) => this.listen(cell, place));
    for (const surface of [".map", ".tokens"]) this.part(surface).onkeydown = (event) => this.onKey(event);
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  showPicture(picture) {
    this.part(".pictures").hidden = !picture;
    this.part(".map").toggleAttribute("hidden", !this.places.paths);
    this.part(".tokens").hidden = Boolean(this.places.paths);
    this.hasGrid = Boolean(picture?.token_grid.length);
    if (!picture) return;
    const [width, height] = picture.size;
    for (const svg of this.root.querySelectorAll("svg")) {
      svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
      const attributes = {width, height, href: `data:image/jpeg;base64,${picture.jpeg}`};
      for (const entry of Object.entries(attributes)) svg.querySelector("image").setAttribute(...entry);
    }
    this.part(".grid").setAttribute("d", picture.token_grid.join(""));
  }

  drawShapes() {
    const cells = this.places.paths.map((path) => {
      const cell = document.createElementNS(SVG, "path");
      cell.setAttribute("d", path);
      return cell;
    });
    // Small shapes lie on top, so that each can be pointed at.
    const order = [...cells.keys()].sort((a, b) => this.places.areas[b] - this.places.areas[a]);
    this.part(".map g").append(...order.map((place) => cells[place]));
    return cells;
  }

  writeTokens() {
    const cells = this.places.texts.map((text) => element("span", text.replaceAll("\n", "↵\n") || "∅"));
    this.part(".tokens").append(...cells);
    return cells;
  }

  listen(cell, place) {
    cell.dataset.place = place;
    cell.onpointermove = (event) => {
      if (event.pointerType === "mouse" && cursor !== place) moveTo(place);
    };
    cell.onclick = () => {
      if (cursor === place) reference = place;
      moveTo(place);
    };
  }

  onKey(event) {
    const steps = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1};
    const here = this.clipped(cursor);
    if (event.key === "Enter") {
      reference = here;
      paint();
    } else if (event.key in steps) {
      const isVertical = event.key === "ArrowUp" || event.key === "ArrowDown";
      moveTo(isVertical ? this.above(here, -steps[event.key]) : this.after(here, steps[event.key]));
      this.cells[cursor].scrollIntoView({block: "nearest"});
    } else {
      return;
    }
    event.preventDefault();
  }

  centres() {
    return this.cells.map((cell) => {
      const box = cell.getClientRects()[0] ?? cell.getBoundingClientRect();
      return {x: box.left + box.width / 2, y: Math.round(box.top + box.height / 2)};
    });
  }

  /** The next place in reading order, or with -1 the one before. */
  after(place, step) {
    const at = this.centres();
    const order = [...at.keys()];
    if (this.places.paths) order.sort((a, b) => at[a].y - at[b].y || at[a].x - at[b].x);
    return order[order.indexOf(place) + step] ?? place;
  }

  /** The nearest place above, or with -1 below. */
  above(place, sign) {
    const at = this.centres();
    const rise = (other) => sign * (at[place].y - at[other].y);
    const candidates = [...at.keys()].filter((other) => rise(other) > 1);
    const sideways = this.places.paths ? 2 : 0.01;
    const cost = (other) => rise(other) + sideways * Math.abs(at[other].x - at[place].x);
    return candidates.length ? leastBy(candidates, cost) : place;
  }

  clipped(place) {
    return Math.min(place, this.cells.length - 1);
  }

  /** Takes the values of the layer and option of these names, which are NaN if it lacks them. */
  read(layerName, optionName) {
    const {layers, options = [], cosines, words} = this.view;
    const layer = layers.length ? layers.indexOf(layerName) : 0;
    const option = options.length ? options.indexOf(optionName) : 0;
    const n = this.cells.length;
    const first = (layer * Math.max(options.length, 1) + option) * n;
    this.words = words?.slice(first, first + n);
    if (layer < 0 || option < 0) {
      this.values = Array(n).fill(NaN);
    } else if (cosines) {
      this.values = this.cosinesWith(this.clipped(reference), cosines[layer]);
    } else {
      this.values = [...this.allValues.subarray(first, first + n)];
    }
  }

  cosinesWith(place, {least, steps}) {
    const triangle = atob(steps);
    return this.cells.map((_, other) => {
      const row = Math.max(place, other);
      const step = triangle.charCodeAt((row * (row + 1)) / 2 + Math.min(place, other));
      return least + ((1 - least) * step) / 255;
    });
  }

  paint(low, high) {
    this.cells.forEach((cell, place) => {
      const value = this.values[place];
      const isOnScale = place >= this.nOffScale && Number.isFinite(value);
      const share = Math.min(Math.max((value - low) / (high - low || 1), 0), 1);
      const fill = isOnScale ? colour(share) : OFF_SCALE;
      cell.dataset.value = value;
      if (this.places.paths) {
        cell.setAttribute("fill", fill);
      } else {
        cell.style.cssText = `background: ${fill}; color: ${isOnScale && share < 0.55 ? "#fff" : "#000"}`;
        cell.classList.toggle("current", place === this.clipped(cursor));
      }
    });
    this.outline(".cursor", this.clipped(cursor));
    this.outline(".reference", this.view.cosines ? this.clipped(reference) : null);
    this.part(".grid").toggleAttribute("hidden", !$("grid").checked);
    this.part(".readout").replaceChildren(...this.readout());
  }

  outline(selector, place) {
    for (const path of this.root.querySelectorAll(selector)) path.setAttribute("d", this.places.paths?.[place] ?? "");
  }

  readout() {
    const place = this.clipped(cursor);
    const value = this.values[place];
    const names = this.places.names;
    // A cosine is stored in one byte, which is good for two decimals.
    const number = this.view.cosines ? value.toFixed(2) : significant(value);
    const word = this.words?.length ? ` for ${JSON.stringify(this.words[place])}` : "";
    const other = this.view.cosines ? `, against ${names[this.clipped(reference)]}` : "";
    return [element("b", Number.isNaN(value) ? "No value" : number + word), ` at ${names[place]}${other}`];
  }
}

/** Offers these names, and stays on the chosen one if it is among them. */
function offer(menu, names) {
  const chosen = menu.value;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  menu.parentElement.hidden = !names.length;
}

function moveTo(place) {
  cursor = place;
  paint();
}

function paint() {
  const view = panels[0].view;
  const layerName = view.layers[$("layer").value];
  for (const panel of panels) panel.read(layerName, $("option").value);
  const values = panels.flatMap((panel) => panel.values.slice(panel.nOffScale)).filter(Number.isFinite);
  const [low, high] = view.is_probability || !values.length ? [0, 1] : [Math.min(...values), Math.max(...values)];
  for (const panel of panels) panel.paint(low, high);
  $("layer-name").textContent = layerName ?? "";
  $("layer").ariaValueText = layerName ?? "";
  $("low").textContent = significant(low);
  $("high").textContent = significant(high);
}

/** Everything that is shown follows from the controls, whatever the browser has restored. */
function show() {
  const examples = GROUPS[$("example").value];
  offer($("view"), distinct(examples.flatMap((example) => example.views.map((view) => view.name))));
  panels = examples.flatMap((example) => {
    const view = example.views.find(({name}) => name === $("view").value);
    return view ? [new Panel(example, view)] : [];
  });
  const view = panels[0].view;
  const sameLayer = view.layers.indexOf($("layer-name").textContent);
  $("layer").max = Math.max(view.layers.length - 1, 0);
  $("layer").value = sameLayer < 0 ? view.layers.length >> 1 : sameLayer;
  $("layer").parentElement.hidden = !view.layers.length;
  $("grid").parentElement.hidden = !panels.some((panel) => panel.hasGrid);
  $("how-to-compare").hidden = !view.cosines;
  $("option-name").textContent = view.option_name ?? "";
  offer($("option"), view.options ?? []);
  $("legend").textContent = view.legend;
  $("panels").replaceChildren(...panels.map((panel) => panel.root));
  paint();
}

function menuName(examples) {
  const ids = examples.map(({id}) => id).join(" and ");
  return examples[0].picture ? ids : `${ids}: ${examples[0].text.replace(/^[^]*user: /, "").slice(0, 50)}`;
}

GROUPS.forEach((examples, n) => $("example").add(new Option(menuName(examples), n)));
$("scale").style.background = `linear-gradient(to right, ${VIRIDIS.map((rgb) => `rgb(${rgb})`)})`;
for (const id of ["example", "view"]) $(id).addEventListener("change", show);
for (const id of ["option", "layer", "grid"]) $(id).addEventListener("input", paint);
window.addEventListener("pageshow", show);
const firstPlaces = GROUPS[0][0].views[0].places;
const areas = firstPlaces.areas ?? [];
// On a grid the middle cell, and else the smallest region, which is seldom the background.
const isGrid = Math.max(...areas) <= 1.5 * Math.min(...areas);
reference = isGrid ? areas.length >> 1 : areas.indexOf(Math.min(...areas));
cursor = firstPlaces.texts ? firstPlaces.names.length - 1 : 0;
show();
