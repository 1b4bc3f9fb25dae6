// Three charts of the last minutes, with a point for each second. Each says its figures in words.

import { byId, element, setText } from "./dom.js";
import { ago, count, duration } from "./format.js";

const HEIGHT = 130;
const RATE_SECONDS = 3;
const DRAW_MS = 3500; // Every other poll: drawing costs as much as all the rest of the page.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const minutesAgo = (time) => (time ? `${-time / 60} min ago` : "now");

class Chart {
  /** `series` pairs a label with a colour. `scattered` is for values that come now and then. */
  constructor(id, format, series, { scattered = false } = {}) {
    Object.assign(this, { format, series, scattered });
    this.caption = byId(id).querySelector("p");
    this.holder = byId(id).appendChild(element("div"));
    new ResizeObserver(() => this.reset()).observe(this.caption);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.reset());
  }

  show(columns, ...summary) {
    const [text, now] = [JSON.stringify(columns), performance.now()];
    if (!this.plot || (text !== this.text && now - this.drawn > DRAW_MS)) {
      const times = columns[0].map((_, index) => index + 1 - columns[0].length);
      Object.assign(this, { text, drawn: now, data: [times, ...columns] });
      if (this.plot) this.plot.setData(this.data);
      else this.reset();
    }
    this.summary = summary;
    this.describe();
  }

  reset() {
    this.plot?.destroy();
    const width = this.holder.clientWidth;
    this.plot = this.data && width ? new uPlot(this.options(width), this.data, this.holder) : null;
  }

  /** The values under the pointer, or else the summary. */
  describe() {
    const index = this.plot?.cursor.idx;
    if (index == null) return this.caption.replaceChildren(...this.summary);
    const values = this.series.map(([label], number) => {
      const value = this.data[number + 1][index];
      return `${label} ${value == null ? "–" : this.format(value)}`;
    });
    setText(this.caption, `${ago(-this.data[0][index])}: ${values.join(", ")}`);
  }

  options(width) {
    const axis = {
      stroke: colour("quiet"),
      font: "11px system-ui, sans-serif",
      grid: { stroke: colour("line"), width: 1 },
      ticks: { show: false },
    };
    const lines = this.series.map(([, name]) => ({
      stroke: colour(name),
      width: 1.5,
      ...(this.scattered && { paths: () => null }),
      points: { show: this.scattered, filter: lonePoints, size: 5, fill: colour(name) },
    }));
    return {
      width,
      height: HEIGHT,
      padding: [10, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: { x: { time: false }, y: { range: (_, __, most) => [0, 1.1 * most || 1] } },
      axes: [
        { ...axis, size: 22, incrs: [60], values: (_, at) => at.map(minutesAgo) },
        { ...axis, size: 56, space: 28, values: (_, at) => at.map(this.format) },
      ],
      series: [{}, ...lines],
      hooks: { setCursor: [() => this.describe()] },
    };
  }
}

/** A line does not show a value with no neighbour, and a stall is just such a value. */
function lonePoints(plot, series, scattered) {
  if (scattered) return null;
  const values = plot.data[series];
  const lone = (index) => values[index] != null && (values[index - 1] ?? values[index + 1]) == null;
  return [...values.keys()].filter(lone);
}

const WAITS = [
  ["worst", "warn"],
  ["mean", "accent"],
];
const throughput = new Chart("throughput-chart", (rate) => `${+rate.toFixed(1)}/s`, [
  ["tokens", "accent"],
]);
const firstToken = new Chart("first-token-chart", duration, WAITS, { scattered: true });
const gap = new Chart("gap-chart", duration, WAITS);

function showWaits(chart, pairs) {
  const [means, worsts] = [0, 1].map((column) => pairs.map((pair) => pair[column]));
  const latest = means.findLast((mean) => mean != null);
  if (latest == null) return chart.show([worsts, means], `none in ${duration(pairs.length)}`);
  const worst = element("span", "warn", `worst ${duration(Math.max(...worsts))}`);
  chart.show([worsts, means], `latest mean ${duration(latest)}, `, worst);
}

export function showCharts({ generated, first_token, gap: gaps }) {
  const rate = generated.slice(-RATE_SECONDS).reduce((sum, each) => sum + each) / RATE_SECONDS;
  throughput.show([generated], `${count(rate)} tokens a second`);
  showWaits(firstToken, first_token);
  showWaits(gap, gaps);
}
