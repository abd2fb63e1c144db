"use strict";

const MODEL_TINTS = ["#3b82f6", "#a855f7", "#0ea5a4", "#f59e0b", "#ec4899", "#84a31a", "#6366f1", "#b4693a"];
const STAGE_TINTS = {
  load: "#ec4899", queue: "#f59e0b", route: "#94a3b8", "engine.queue": "#c084fc", prefill: "#3b82f6", decode: "#10b981",
};
const opened = new Set();
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a user or an engine wrote is ever read as markup.
function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function styled(node, styles) {
  for (const [name, value] of Object.entries(styles)) node.style.setProperty(name, value);
  return node;
}

const percent = (share) => `${100 * Math.min(1, share)}%`;
const ms = (value) => (value >= 1000 ? `${(value / 1000).toFixed(1)} s` : `${value.toFixed(value < 10 ? 1 : 0)} ms`);
const ago = (s) => (s < 90 ? `${Math.round(s)} s` : s < 5400 ? `${Math.round(s / 60)} min` : `${Math.round(s / 3600)} h`);
const bar = (start, width, tint) => styled(el("i"), { left: percent(start), width: percent(width), "--tint": tint });

function meter(label, value, limit) {
  if (value === null) return null;
  const tint = limit && value > limit ? "var(--bad)" : "var(--good)";
  return el(".meter", el("span.dim", label), limit ? el(".track", bar(0, value / limit, tint)) : el("span"),
    el("span", ms(value), el("span.dim", limit ? ` of ${ms(limit)}` : ", no limit")));
}

function modelPanel(model, tint) {
  const { history, step_s, ...traffic } = model.traffic;
  const peak = Math.max(1, ...history.map(([good, other]) => good + other));
  const [good, all] = history.slice(-60 / step_s).reduce(([g, a], [x, y]) => [g + x, a + x + y], [0, 0]);
  const part = (count, colour) => styled(el("div"), { height: percent(count / peak), background: colour });
  return el(".panel",
    el(".line", styled(el("span.dot"), { "--tint": tint }), el("h3", model.name), el("span.dim.small", model.task),
      !model.ready && el("span.pill.warn", "not ready"),
      el("span.end", `${model.requests_per_s.toFixed(1)} req/s`, model.waiting > 0 && el("span.warn", `, ${model.waiting} waiting`))),
    el(".history", history.map(([within, other]) => el("div", part(other, "var(--bad)"), part(within, tint)))),
    el(".line.small.dim", `last ${ago(history.length * step_s)}`,
      all > 0 && el("span.end", `${((100 * good) / all).toFixed(1)}% within limits in the last minute`)),
    meter("first token p95", traffic.ttft_p95_ms, traffic.ttft_limit_ms),
    meter("token p95", traffic.tpot_p95_ms, traffic.tpot_limit_ms),
    model.placements.map((p) => el(".line.small",
      el("b", p.format), `on ${p.pool}`, el(p.support === "fallback" ? "span.warn" : "span.dim", p.support),
      el("span.end", `${p.ready} of ${p.wanted} ready`), p.pending && el("span.warn", p.pending))));
}

function tile(residents, card) {
  const readings = [
    card?.used_mib != null && `${(card.used_mib / 1024).toFixed(0)} GiB`,
    card?.power_w != null && `${card.power_w.toFixed(0)} W`,
    card?.temperature_c != null && `${card.temperature_c} °C`,
  ].filter(Boolean).join(" · ");
  const state = (r) => (r.degraded ? el(".bad", "degraded") : el("div", r.state === "ready" ? `${r.requests} running` : r.state));
  const node = el(`.card${residents.length ? ".used" : ""}${residents.some((r) => r.degraded) ? ".degraded" : ""}`,
    residents.length ? residents.map((r) => [el("b", r.model), r.format, state(r)]) : "free", readings && el("div", readings));
  node.title = [card?.uuid, ...residents.flatMap((r) => [r.id, r.degraded, ...r.kernels])].filter(Boolean).join("\n");
  return styled(node, { "--tint": residents[0]?.tint ?? "none" });
}

function downloadLine({ source, bytes_done, bytes, failure }) {
  const progress = bytes ? `${(bytes_done / 1e9).toFixed(1)} of ${(bytes / 1e9).toFixed(1)} GB` : "under way";
  return failure ? el(".host.bad", failure) : el(".host", `downloading ${source}: ${progress}`);
}

function hostPanels(pool, replicas) {
  return pool.hosts.map((host) => {
    const here = replicas.filter((replica) => replica.host === host && replica.pool === pool.name);
    const tiles = pool.cards.length
      ? pool.cards.filter((card) => card.host === host).map((card) => tile(here.filter((r) => r.cards.includes(card.uuid)), card))
      : here.map((replica) => tile([replica]));
    const size = pool.memory_mib > 0 && `${Math.round(pool.memory_mib / 1024)} GiB${pool.described ? ", described" : ""}`;
    const { state } = fleet.hosts.find(({ name }) => name === host);
    const downloads = fleet.downloads.filter((download) => download.host === host).map(downloadLine);
    return el(".panel", el(".line", el("h3", host), state !== "up" && el("span.pill.warn", state), el("span.dim.small.end", size)),
      el(".host.dim", pool.name), el(".cards", tiles), downloads);
  });
}

function requestRows(trace, longest) {
  const tint = (stage) => STAGE_TINTS[stage.name] ?? "#94a3b8";
  const span = (stage, whole) => bar(stage.start_s / whole, stage.seconds / whole, tint(stage));
  const tone = { good: "good", late: "warn", failed: "bad" }[trace.result] ?? "dim";
  const name = `${trace.id} ${trace.at}`;
  const row = el("tr", el("td.dim", new Date(1000 * trace.at).toLocaleTimeString([], { hour12: false })), el("td", trace.name),
    el("td", trace.key), el("td.dim", trace.format), el(`td.${tone}`, trace.result), el("td", ms(1000 * trace.seconds)),
    el("td.wide", el(".track", trace.stages.map((stage) => span(stage, Math.max(longest, trace.seconds))))));
  row.tabIndex = 0;
  row.onclick = () => { opened.delete(name) || opened.add(name); draw(); };
  row.onkeydown = (event) => event.key === "Enter" && row.onclick();
  if (!opened.has(name)) return row;
  const facts = [trace.id, trace.pool, `${trace.input_tokens} tokens in, ${trace.output_tokens} out`,
    trace.joules !== null && `${trace.joules.toFixed(1)} J`, trace.attributes["error.type"]];
  const detail = el("td", el(".dim.small", facts.filter(Boolean).join(" · ")), trace.stages.map((stage) =>
    el(".meter", stage.name, el(".track", span(stage, trace.seconds)), el("span", ms(1000 * stage.seconds)))));
  detail.colSpan = 7;
  return [row, el("tr.waterfall", detail)];
}

let fleet, traces = [];

function draw() {
  const tints = new Map(fleet.models.map((model, index) => [model.name, MODEL_TINTS[index % MODEL_TINTS.length]]));
  const replicas = fleet.models.flatMap((model) => model.placements.flatMap((p) =>
    p.replicas.map((r) => ({ ...r, model: model.name, format: p.format, pool: p.pool, tint: tints.get(model.name) }))));
  const cards = fleet.pools.flatMap((pool) => pool.cards);
  const simulated = fleet.models.some((model) => model.placements.some((p) => p.engine === "simulated"));
  const starting = fleet.deploying.length || fleet.models.some((model) => !model.ready);
  byId("summary").replaceChildren(el(".line",
    fleet.problems.length ? el("span.pill.bad", `${fleet.problems.length} to fix`) : el(starting ? "span.pill.warn" : "span.pill.good", starting ? "starting" : "all well"),
    simulated && el("span.pill.dim", "simulated"),
    cards.length > 0 && el("span.dim", `${cards.filter((card) => card.replicas.length).length} of ${cards.length} cards in use`)));
  byId("findings").replaceChildren(
    ...fleet.problems.map((text) => el(".panel.finding.bad", el("span", text))),
    ...fleet.warnings.map((text) => el(".panel.finding.warn", el("span", text))));
  byId("models").replaceChildren(...fleet.models.map((model) => modelPanel(model, tints.get(model.name))));
  byId("pools").replaceChildren(...fleet.pools.flatMap((pool) => hostPanels(pool, replicas)));
  const longest = Math.max(...traces.filter((trace) => trace.result !== "started").map((trace) => trace.seconds), 1e-9);
  const legend = Object.entries(STAGE_TINTS).map(([name, tint]) => [styled(el("span.dot"), { "--tint": tint }), name]);
  const head = el("tr", ["time", "request", "key", "format", "result", "took", ""].map((name) => el("th", name)));
  byId("requests").replaceChildren(el(".line.small.dim", legend),
    el("table", el("thead", head), el("tbody", traces.map((trace) => requestRows(trace, longest)))));
  byId("decisions").replaceChildren(...fleet.decisions.slice(0, 6).map((d) =>
    el("div", el("b", `${d.model}: ${d.before} → ${d.after}`), ` ${d.placement}`, el("br"), el("span.dim", `${ago(d.ago_s)} ago: ${d.reason}`))));
}

async function ask(path) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { headers: key ? { authorization: `Bearer ${key}` } : {} });
  byId("login").hidden = ![401, 403].includes(response.status);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function refresh() {
  try {
    fleet = await ask("status");
    // The list holds still while one of its requests is open.
    if (!opened.size) ({ traces } = await ask("traces?limit=10"));
    draw();
    document.querySelector("main").hidden = false;
  } catch (error) {
    byId("summary").replaceChildren(el("span.pill.bad", "not current"), el("span.dim", error.message));
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.querySelector("input").value.trim());
  refresh();
};
refresh();
setInterval(() => document.hidden || refresh(), 2000);
