// Prints the first message of a WebSocket and of an EventSource. URL has no scheme.
for (const open of [(url) => new WebSocket("ws:" + url), (url) => new EventSource("http:" + url)]) {
  const stream = open(process.env.URL);
  console.log(await new Promise((resolve) => {
    stream.onmessage = (event) => resolve(event.data);
    stream.onerror = () => resolve("refused");
  }));
}
process.exit();
