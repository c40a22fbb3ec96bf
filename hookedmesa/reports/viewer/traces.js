// The slider's track has the same margins, in viewer.css, so that a step lies at one place in all.
const MARGIN = { l: 48, r: 10, t: 4, b: 20 };

// The charts beneath the slider. They share one range of steps.
class Traces {
  constructor(scene, last, seek) {
    Object.assign(this, { scene, last, seek, range: [0, last], charts: new Map(), step: 0 });
    for (const trace of scene.traces) if (trace.shown) this.add(trace);
    this.fillMenu();
  }

  fillMenu() {
    const menu = byId("more");
    const hidden = this.scene.traces.filter((trace) => !this.charts.has(trace));
    menu.replaceChildren(new Option("Add a trace…", ""));
    for (const label of new Set(hidden.map((trace) => trace.group))) {
      const group = menu.appendChild(Object.assign(element("optgroup", ""), { label }));
      hidden.forEach((trace, place) => trace.group === label && group.append(new Option(trace.name, place)));
    }
    menu.disabled = !hidden.length;
    menu.onchange = () => {
      this.add(hidden[menu.value]);
      this.fillMenu();
      this.show(this.step);
    };
  }

  add(trace) {
    const box = byId("traces").appendChild(element("div", "trace"));
    const [head, area, plot, cursor] = ["head", "area", "plot", "cursor"].map((name) => element("div", name));
    const values = this.scene.episodes.map((_, index) => coloured("span", "value", "", index));
    const close = Object.assign(element("button", "close", "×"), { title: "Remove this trace" });
    head.append(element("b", "", trace.name), ...values, close);
    area.append(plot, cursor);
    box.append(head, element("small", "", trace.meaning), area);
    this.charts.set(trace, { plot, cursor, values });
    this.draw(plot, trace);
    close.onclick = () => {
      Plotly.purge(plot);
      box.remove();
      this.charts.delete(trace);
      this.fillMenu();
    };
    plot.on("plotly_relayout", (change) => "xaxis.range[0]" in change && this.zoom([...plot.layout.xaxis.range]));
    plot.on("plotly_doubleclick", () => this.zoom([0, this.last]));
    area.onclick = (event) => {
      const { left, width } = area.getBoundingClientRect();
      const part = (event.clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r);
      this.seek(this.range[0] + part * (this.range[1] - this.range[0]));
    };
  }

  draw(plot, trace) {
    const { scene } = this;
    const lines = scene.episodes.map((episode, index) => {
      const y = trace.lines[index] ?? [];
      // The first is wider, and still shows where a later one lies on it.
      const line = { color: colourOf(index), width: index ? 1.6 : 4, dash: index < 2 ? "solid" : "4px,2px" };
      return { x: y.map((_, place) => stepAt(scene, episode, place)), y, line, opacity: index ? 1 : 0.55, mode: y.length > 2 ? "lines" : "lines+markers" };
    });
    const corners = scene.episodes.flatMap((episode) => episode.handed).flatMap(([from, to]) => [from, from, to + 1, to + 1]);
    const shade = {
      x: corners, y: corners.map((_, n) => (n % 4 === 1 || n % 4 === 2 ? 1 : 0)), yaxis: "y2",
      mode: "none", fill: "tozeroy", fillcolor: HANDED,
    };
    const shapes = trace.levels.map((level) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: level, y1: level, line: { width: 1, dash: "dot", color: "#1b1f23" },
    }));
    // A flat line keeps a range of its own size, which does not magnify its rounding.
    const known = lines.flatMap(({ y }) => y).concat(trace.levels).filter((value) => value != null);
    const [low, high] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
    const room = Math.max(0.06 * (high - low), 0.01 * Math.abs(high)) || 1;
    const layout = {
      margin: MARGIN, showlegend: false, hovermode: false, shapes, font: { size: 10 },
      // On a touch screen, dragging scrolls the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      xaxis: { range: [...this.range], showgrid: false, zeroline: false, showline: true, linecolor: "#d8dee4", automargin: false },
      yaxis: { range: [low - room, high + room], fixedrange: true, nticks: 4, zerolinecolor: "#d8dee4", automargin: false },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    Plotly.newPlot(plot, [...lines, shade], layout, { displayModeBar: false, responsive: true, showTips: false });
  }

  zoom(range) {
    this.range = range;
    for (const { plot } of this.charts.values()) Plotly.relayout(plot, { "xaxis.range": [...range] });
    this.show(this.step);
  }

  show(step) {
    this.step = step;
    const part = (step - this.range[0]) / (this.range[1] - this.range[0]);
    for (const [trace, { cursor, values }] of this.charts) {
      cursor.hidden = part < 0 || part > 1;
      cursor.style.left = `calc(${MARGIN.l}px + ${part} * (100% - ${MARGIN.l + MARGIN.r}px))`;
      this.scene.episodes.forEach((episode, index) => {
        const line = trace.lines[index] ?? [];
        values[index].textContent = line.length ? figure(line[placeOf(this.scene, episode, step)]) : "";
      });
    }
  }
}
