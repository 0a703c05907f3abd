// Runs a package manager so that it can reach the registries and nothing else: node fence.js REGISTRY... -- COMMAND...
//
// A package from the registry may itself depend on any address, and not every manager can be told to refuse that.
// So the manager gets this proxy. It goes on through the user's own proxy, if they have one.
const { spawn } = require("child_process");
const http = require("http");
const net = require("net");

const words = process.argv.slice(2);
const [program, ...rest] = words.slice(words.indexOf("--") + 1);
const portOf = (url) => url.port || (url.protocol === "https:" ? 443 : 80);
const placeOf = (url) => `${url.hostname}:${portOf(url)}`;
const allowed = new Set(words.slice(0, words.indexOf("--")).map((address) => placeOf(new URL(address))));
const setting = (name) => process.env[name] || process.env[name.toUpperCase()] || "";

function usersProxy(url) {
  const address = setting(url.protocol === "https:" ? "https_proxy" : "http_proxy") || setting("all_proxy");
  const exempt = setting("no_proxy").split(/[\s,]+/).filter(Boolean);
  if (!address || exempt.some((host) => host === "*" || url.hostname.endsWith(host.replace(/^\*?\./, "")))) return null;
  const proxy = new URL(address.includes("://") ? address : `http://${address}`);
  const login = Buffer.from(decodeURIComponent(`${proxy.username}:${proxy.password}`)).toString("base64");
  const headers = proxy.username ? { "proxy-authorization": `Basic ${login}` } : {};
  return { host: proxy.hostname, port: portOf(proxy), headers };
}

const refused = new Set();
function isAllowed(url) {
  if (!allowed.has(placeOf(url))) refused.add(url.host);
  return allowed.has(placeOf(url));
}

const server = http.createServer((request, response) => {
  const url = new URL(request.url);
  if (!isAllowed(url)) return response.writeHead(403).end();
  const proxy = usersProxy(url);
  const headers = { ...request.headers, ...(proxy && proxy.headers) };
  const target = proxy ? { ...proxy, path: url.href } : { host: url.hostname, port: portOf(url), path: url.pathname + url.search };
  const onward = http.request({ ...target, method: request.method, headers }, (answer) => {
    answer.pipe(response.writeHead(answer.statusCode, answer.headers));
  });
  request.pipe(onward.on("error", () => response.destroy()));
});

server.on("connect", (request, client) => {
  const url = new URL(`https://${request.url}`);
  const drop = () => client.destroy();
  client.on("error", drop);
  if (!isAllowed(url)) return client.end("HTTP/1.1 403 Forbidden\r\n\r\n");
  const join = (onward) => {
    client.write("HTTP/1.1 200 OK\r\n\r\n");
    client.pipe(onward.on("error", drop)).pipe(client);
  };
  const proxy = usersProxy(url);
  if (proxy) {
    const onward = http.request({ ...proxy, method: "CONNECT", path: request.url }).on("error", drop);
    onward.on("connect", (answer, socket) => (answer.statusCode === 200 ? join(socket) : drop())).end();
  } else {
    const onward = net.connect(portOf(url), url.hostname, () => join(onward)).on("error", drop);
  }
});

server.listen(0, "127.0.0.1", () => {
  const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !/proxy$/i.test(name)));
  const names = ["http_proxy", "https_proxy", "npm_config_proxy", "npm_config_https_proxy", "yarn_http_proxy", "yarn_https_proxy"];
  for (const name of [...names, ...names.map((name) => name.toUpperCase())]) env[name] = `http://127.0.0.1:${server.address().port}`;
  spawn(program, rest, { env, stdio: "inherit" }).on("exit", (code) => {
    if (code !== 0) for (const host of refused) console.log(`ctxagent-warning: a package comes from ${host}, and not from the registry`);
    process.exit(code === 0 ? 0 : 1);
  });
});
