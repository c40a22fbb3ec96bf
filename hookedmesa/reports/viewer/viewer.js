// A run's text reaches the page only through textContent.
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#808080", "#E69F00"];
const STEPS_A_SECOND = 25;
const LONGEST_PLAY_SECONDS = 15;
const byId = (id) => document.getElementById(id);
const percent = (part) => `${100 * part}%`;

// Appends an element, in the colour of an episode if its index is given.
function add(parent, tag, className, text = "", index = null) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  if (index !== null) made.style.setProperty("--own", COLOURS[index % COLOURS.length]);
  return parent.appendChild(made);
}

function shape(parent, tag, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return parent.appendChild(made);
}

// The line breaks where a value is missing, and a value on its own is a dot.
const pathOf = (xs, ys) =>
  ys.map((y, n) => (y === null ? "" : ys[n - 1] == null ? `M${xs[n]} ${y}h0` : `L${xs[n]} ${y}`)).join("");

function figure(value) {
  if (value == null) return "–";
  const rounded = Number(value.toPrecision(4));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e6) ? rounded.toExponential() : String(rounded);
}

// Round values between two ends, at most one more than `most`.
function ticks(low, high, most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const gap = power * [1, 2, 5, 10].find((each) => (high - low) / (power * each) <= most);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

// An episode has a value at every stride-th step, and one at its end.
const placeOf = (scene, episode, step) =>
  step >= episode.length ? Math.ceil(episode.length / scene.stride) : Math.floor(step / scene.stride);

// Each stage is filled once, and gives a function that shows a step.
function filmStage(screen, episode) {
  const image = Object.assign(add(screen, "img", "frame"), { alt: `A frame of ${episode.name}` });
  let shown = -1;
  return (step) => {
    const index = Math.max(0, episode.frame_steps.findLastIndex((at) => at <= step));
    if (index !== shown) image.src = `data:image/jpeg;base64,${episode.frames[index]}`;
    shown = index;
  };
}

function fieldStage(screen, scene, episode) {
  const scale = 95 / scene.arena.reach;
  const track = (name) => [["x", scale], ["y", -scale]].map(([axis, by]) => episode.places[name + axis].map((v) => v && v * by));
  const [[x, y], goal, basin] = ["", "goal_", "basin_"].map(track);
  const field = shape(screen, "svg", { class: "field", viewBox: "-100 -100 200 200" });
  // Stacked discs shade the field, with an edge wherever it falls by a tenth of its height.
  const shading = shape(field, "g", { "fill-opacity": 0.03 });
  for (let n = 1; n < 10; n++) shape(shading, "circle", { r: scale * scene.arena.width * Math.sqrt(-2 * Math.log(n / 10)) });
  shape(field, "path", { class: "ahead", d: pathOf(x, y) });
  const behind = shape(field, "path", { class: "behind" });
  const mark = (name, d) => {
    const group = shape(field, "g");
    shape(group, "path", { class: "mark", d });
    shape(group, "text", { y: -7 }).textContent = name;
    return group;
  };
  const moving = [
    [mark("start", "M-2-2h4v4h-4z"), [[x[0]], [y[0]]]],
    [mark("goal", "M0-4L4 0L0 4L-4 0z"), goal],
    [mark("basin", "M-3-3L3 3M-3 3L3-3"), basin],
    [shading, goal],
    [shape(field, "circle", { class: "agent", r: 4.5 }), [x, y]],
  ];
  return (step) => {
    const at = placeOf(scene, episode, step);
    behind.setAttribute("d", pathOf(x, y.slice(0, at + 1)));
    for (const [each, [xs, ys]] of moving) each.setAttribute("transform", `translate(${xs[at] ?? xs[0]} ${ys[at] ?? ys[0]})`);
  };
}

function addStage(scene, episode, index) {
  const caption = add(byId("captions"), "div", "caption", "", index);
  for (const [tag, text] of [["b", episode.name], ["span", episode.score], ["small", episode.role]]) add(caption, tag, "", text);
  const stage = add(byId("stages"), "div", "stage", "", index);
  add(stage, "b", "", episode.name);
  const [screen, status] = [add(stage, "div", "screen"), add(stage, "span", "status")];
  let draw = () => {};
  if (episode.frames.length) draw = filmStage(screen, episode);
  else if (episode.places.x) draw = fieldStage(screen, scene, episode);
  return (step) => {
    const handed = episode.handed.some(([from, to]) => from <= step && step <= to);
    stage.classList.toggle("handed", handed);
    status.textContent = step >= episode.length ? `ended at step ${episode.length}` : handed ? "handed over" : "";
    draw(step);
  };
}

// The charts beneath the slider. They share one range of steps.
class Traces {
  constructor(scene, last) {
    Object.assign(this, { scene, last, range: [0, last], charts: new Map() });
    for (const trace of scene.traces) if (trace.shown) this.add(trace);
    this.refresh();
  }

  partOf = (step) => (step - this.range[0]) / (this.range[1] - this.range[0]);

  refresh() {
    const menu = byId("more");
    const hidden = this.scene.traces.filter((trace) => !this.charts.has(trace));
    menu.replaceChildren(new Option("Add a trace…", ""));
    for (const label of new Set(hidden.map((trace) => trace.group))) {
      const group = Object.assign(add(menu, "optgroup", ""), { label });
      hidden.forEach((trace, place) => trace.group === label && group.append(new Option(trace.name, place)));
    }
    menu.disabled = !hidden.length;
    menu.onchange = () => (this.add(hidden[menu.value]), this.refresh());
    for (const [trace, { plot }] of this.charts) this.draw(plot, trace);
    this.show(slider.valueAsNumber);
  }

  add(trace) {
    const box = add(byId("traces"), "div", "trace");
    const head = add(box, "div", "head");
    add(head, "b", "", trace.name);
    const values = this.scene.episodes.map(({ name }, index) => Object.assign(add(head, "span", "value", "", index), { title: name }));
    const onclick = () => (box.remove(), this.charts.delete(trace), this.refresh());
    Object.assign(add(head, "button", "close", "×"), { title: "Remove this trace", onclick });
    add(box, "small", "", trace.meaning);
    const area = add(box, "div", "area");
    const [plot, cursor, band] = ["plot", "cursor", "band"].map((name) => add(area, "div", name));
    this.charts.set(trace, { plot, cursor, values });
    this.listen(area, band);
  }

  // Hovering shows a step's values, a click goes there, and a drag with the mouse zooms.
  listen(area, band) {
    let from = null;
    const stepAt = ({ clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      return Math.round(this.range[0] + Math.min(Math.max((clientX - left) / width, 0), 1) * (this.range[1] - this.range[0]));
    };
    const span = (event) => [from ?? event, event].map(stepAt).sort((a, b) => a - b);
    area.onpointerdown = (event) => area.setPointerCapture((from = event).pointerId);
    area.onpointermove = (event) => {
      const [left, right] = span(event).map(this.partOf);
      Object.assign(band.style, { left: percent(left), width: percent(right - left) });
      band.dataset.step = stepAt(event);
      this.show(slider.valueAsNumber, stepAt(event));
    };
    area.onpointerup = (event) => {
      const [low, high] = span(event);
      if (from && Math.abs(event.clientX - from.clientX) > 8 && high > low) (this.range = [low, high]), this.refresh();
      else pause(), seek(stepAt(event));
      from = null;
    };
    area.onpointerleave = () => ((from = null), this.show(slider.valueAsNumber));
    area.ondblclick = () => ((this.range = [0, this.last]), this.refresh());
  }

  draw(plot, trace) {
    const { scene } = this;
    const known = [...trace.lines, trace.levels].flat().filter((value) => value !== null);
    const [least, most] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
    // A flat line keeps a range of its own size, which does not magnify its rounding.
    const room = Math.max(0.06 * (most - least), 0.01 * Math.abs(most)) || 1;
    const depthOf = (value) => (value === null ? null : (most + room - value) / (most - least + 2 * room));
    plot.replaceChildren();
    const svg = shape(plot, "svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
    const shades = scene.episodes.flatMap(({ handed }) => handed).map(([from, to]) => `M${this.partOf(from)} 0V1H${this.partOf(to + 1)}V0z`);
    shape(svg, "path", { class: "shade", d: shades.join("") });
    for (const value of ticks(least - room, most + room, 5)) {
      shape(svg, "path", { class: "grid", d: `M0 ${depthOf(value)}H1` });
      add(plot, "span", "y", figure(value)).style.top = percent(depthOf(value));
    }
    for (const step of ticks(...this.range, 6).filter(Number.isInteger)) add(plot, "span", "x", step).style.left = percent(this.partOf(step));
    for (const level of trace.levels) if (level !== null) shape(svg, "path", { class: "level", d: `M0 ${depthOf(level)}H1` });
    scene.episodes.forEach((episode, index) => {
      const line = trace.lines[index] ?? [];
      const xs = line.map((_, place) => this.partOf(Math.min(place * scene.stride, episode.length)));
      // The first is wider, and still shows where a later one lies on it.
      const kind = ["wide", "thin"][index] ?? "thin dashed";
      shape(svg, "path", { class: `line ${kind}`, stroke: COLOURS[index % COLOURS.length], d: pathOf(xs, line.map(depthOf)) });
    });
  }

  show(step, hovered = step) {
    for (const [trace, { cursor, values }] of this.charts) {
      cursor.hidden = step < this.range[0] || step > this.range[1];
      cursor.style.left = percent(this.partOf(step));
      this.scene.episodes.forEach((episode, index) => {
        const line = trace.lines[index] ?? [];
        values[index].textContent = line.length ? figure(line[placeOf(this.scene, episode, hovered)]) : "";
      });
    }
  }
}

const slider = byId("time");
let showStep = () => {};
let animation = null;

function seek(step) {
  slider.value = Math.round(step);
  showStep(slider.valueAsNumber);
}

function pause() {
  cancelAnimationFrame(animation);
  animation = null;
  byId("play").textContent = "Play";
}

function play() {
  const last = Number(slider.max);
  let step = slider.valueAsNumber < last ? slider.valueAsNumber : 0;
  let before = null;
  const tick = (now) => {
    const rate = Math.max(STEPS_A_SECOND, last / LONGEST_PLAY_SECONDS) * byId("speed").value;
    step += (rate * (now - (before ?? now))) / 1000;
    before = now;
    if (Math.round(step) !== slider.valueAsNumber) seek(step);
    if (step < last) animation = requestAnimationFrame(tick);
    else pause();
  };
  animation = requestAnimationFrame(tick);
  byId("play").textContent = "Pause";
}

function showScene(scene) {
  pause();
  for (const id of ["notes", "captions", "stages", "handed", "traces"]) byId(id).replaceChildren();
  byId("why").textContent = scene.why;
  byId("arena").hidden = !scene.arena.reach;
  for (const note of scene.notes) add(byId("notes"), "p", "note", note);
  byId("playing").hidden = !scene.episodes.length;
  const last = (slider.max = Math.max(1, ...scene.episodes.map((episode) => episode.length)));
  byId("playing").style.setProperty("--columns", Math.min(scene.episodes.length, 4));
  for (const [from, to] of scene.episodes.flatMap(({ handed }) => handed))
    Object.assign(add(byId("handed"), "i", "").style, { left: percent(from / last), width: percent((to + 1 - from) / last) });
  byId("key").hidden = !byId("handed").children.length;
  const stages = scene.episodes.map((episode, index) => addStage(scene, episode, index));
  const traces = new Traces(scene, last);
  showStep = (step) => {
    byId("clock").textContent = `step ${step} of ${last}`;
    stages.forEach((show) => show(step));
    traces.show(step);
  };
  seek(0);
}

const scenes = JSON.parse(byId("scenes").textContent);
byId("player").hidden = false;
byId("scene-choice").hidden = scenes.length < 2;
byId("scene").append(...scenes.map((scene, place) => new Option(scene.title, place)));
byId("scene").onchange = ({ target }) => showScene(scenes[target.value]);
byId("play").onclick = () => (animation === null ? play() : pause());
slider.oninput = () => (pause(), seek(slider.valueAsNumber));
showScene(scenes[0]);
