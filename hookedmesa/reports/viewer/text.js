// A run's text reaches the page only through textContent. Plotly reads markup in text, so it is
// given nothing but numbers and this file's own words.
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#808080", "#E69F00"];
const HANDED = "rgba(0, 158, 115, 0.14)";
const byId = (id) => document.getElementById(id);
const colourOf = (index) => COLOURS[index % COLOURS.length];

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function coloured(tag, className, text, index) {
  const made = element(tag, className, text);
  made.style.setProperty("--own", colourOf(index));
  return made;
}

const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(4))));

// An episode has a value at every stride-th step, and one at its end.
const stepAt = (scene, episode, place) => Math.min(place * scene.stride, episode.length);
const placeOf = (scene, episode, step) =>
  step >= episode.length ? Math.ceil(episode.length / scene.stride) : Math.floor(step / scene.stride);
const isHanded = (episode, step) => episode.handed.some(([from, to]) => from <= step && step <= to);
