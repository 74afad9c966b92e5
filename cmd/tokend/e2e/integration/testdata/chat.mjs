// Prints a model's id, and then each piece of a streamed reply as it arrives.
// OPENAI_BASE_URL and OPENAI_API_KEY say where to call and with what.
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
try {
  const model = await client.models.retrieve("org/name");
  console.log(model.id);
  const messages = [{ role: "user", content: "Count to three." }];
  for await (const chunk of await client.chat.completions.create({ model: model.id, messages, stream: true })) {
    console.log(chunk.choices[0].delta.content);
  }
} catch (error) {
  console.log(error.message);
  process.exitCode = 1;
}
