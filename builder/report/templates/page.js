"use strict";
// The page is whole without this script, which adds searching and copying. It writes only text into the page.
const all = (selector) => [...document.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

// Shows the items that have every word of the input, and says how many those are.
function filterBy(noun, items, textOf, count, onFound) {
  const input = document.getElementById(`:${noun}-search`);
  if (!input) return;
  // A link can carry a search, as in report.html?package=openssl.
  input.value ||= new URLSearchParams(location.search).get(noun) ?? "";
  const texts = items.map((item) => textOf(item).toLowerCase().replaceAll("_", "-"));
  const apply = () => {
    const words = input.value.toLowerCase().replaceAll("_", "-").split(/[\s=]+/).filter(Boolean);
    items.forEach((item, index) => (item.hidden = !words.every((word) => texts[index].includes(word))));
    const shown = items.filter((item) => !item.hidden);
    document.getElementById(`:${noun}-count`).textContent = words.length ? `${count(shown)} found` : "";
    onFound?.(shown);
  };
  input.addEventListener("input", apply);
  apply();
}

function linksToHolders(row, builds) {
  const bits = BigInt(`0x${row.dataset.holders}`);
  const holders = builds.filter((_, number) => (bits >> BigInt(number)) & 1n);
  holders.sort((one, other) => (other.dataset.state === "live") - (one.dataset.state === "live"));
  const list = make("ul", { className: "holders" });
  for (const { id, dataset } of holders) {
    const item = list.appendChild(make("li"));
    const state = make("span", { className: `role ${dataset.state}`, textContent: dataset.state });
    item.append(make("a", { href: `#${id}`, textContent: dataset.cell }), ` ${dataset.date} `, state);
  }
  return list;
}

// A list of every row's builds would be too long to draw, so each is made when it is opened.
function offerHolders(rows) {
  const builds = all(".build");
  for (const row of rows) {
    const details = make("details");
    details.append(make("summary", { textContent: row.cells[2].textContent }));
    details.addEventListener("toggle", () => details.append(linksToHolders(row, builds)), { once: true });
    row.cells[2].replaceChildren(details);
  }
}

function openIfAlone(rows) {
  if (rows.length === 1) rows[0].querySelector("details").open = true;
}

function offerCopying(command) {
  const button = command.appendChild(make("button", { type: "button", textContent: "Copy" }));
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(command.firstChild.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let part = target; part; part = part.parentElement) {
    part.hidden = false;
    if (part.tagName === "DETAILS") part.open = true;
  }
  target?.scrollIntoView();
}

const packages = all("[data-holders]");
const nameOf = (item) => item.dataset.name;
const versionOf = (row) => `${row.cells[0].textContent} ${row.cells[1].textContent}`;
all("[data-needs-script]").forEach((part) => (part.hidden = false));
filterBy("cell", all("[data-name]"), nameOf, (shown) => new Set(shown.map(nameOf)).size);
offerHolders(packages);
filterBy("package", packages, versionOf, (shown) => shown.length, openIfAlone);
// A page that is served over plain HTTP has no clipboard.
if (navigator.clipboard) all(".command").forEach(offerCopying);
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);
