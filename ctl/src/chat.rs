//! `ctl chat`: one answer, or a conversation.

use std::io::{self, IsTerminal, Write};

use berth_api::control::ErrorBody;
use console::style;
use serde_json::{Value, json};

use crate::client::{Client, parse};
use crate::load::load;
use crate::output::{Failure, Output, plain};

const ROUTE: &str = "/v1/chat/completions";

#[derive(clap::Args)]
pub struct Chat {
    /// A configured or pulled name, or the path of a GGUF file
    model: String,
    /// Without one, a terminal gets a conversation, and other input is the prompt
    prompt: Vec<String>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// From 0, which always takes the likeliest token, to 2
    #[arg(long)]
    temperature: Option<f64>,
    /// The most tokens in an answer
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
}

struct Conversation<'a> {
    client: &'a Client,
    output: Output,
    /// The next request, with the messages so far.
    request: Value,
    messages: Vec<Value>,
}

impl Chat {
    pub async fn run(self, client: &Client, output: Output) -> Result<(), Failure> {
        let limited = client.without_control().await;
        let (client, model) = match &limited {
            // The first request loads the model.
            Some(client) => (client, self.model),
            None => (client, load(client, &self.model, output).await?.name),
        };
        let request = json!({
            "model": model,
            "stream": !output.json,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        });
        let messages = self
            .system
            .iter()
            .map(|text| message("system", text))
            .collect();
        let mut conversation = Conversation {
            client,
            output,
            request,
            messages,
        };
        if !self.prompt.is_empty() {
            conversation.turn(&self.prompt.join(" ")).await
        } else if io::stdin().is_terminal() {
            conversation.converse().await
        } else {
            match io::read_to_string(io::stdin())?.trim_end() {
                "" => Err(Failure::Refused(
                    "there is no prompt. Give one after the model, or on standard input".into(),
                )),
                prompt => conversation.turn(prompt).await,
            }
        }
    }
}

impl Conversation<'_> {
    async fn converse(&mut self) -> Result<(), Failure> {
        let opening = self.messages.len();
        hint("/new starts afresh, and /bye or Ctrl-D leaves.");
        loop {
            eprint!("{} ", style(">").for_stderr().bold());
            let mut line = String::new();
            if io::stdin().read_line(&mut line)? == 0 {
                eprintln!();
                return Ok(());
            }
            match line.trim() {
                "" => {}
                "/bye" => return Ok(()),
                "/new" => self.messages.truncate(opening),
                prompt => match self.turn(prompt).await {
                    Err(Failure::Refused(cause)) => self.output.failure(&cause),
                    outcome => outcome?,
                },
            }
        }
    }

    /// A turn that fails is not remembered.
    async fn turn(&mut self, prompt: &str) -> Result<(), Failure> {
        let question = message("user", prompt);
        self.request["messages"] = self.messages.iter().chain([&question]).cloned().collect();
        let answer = if self.output.json {
            self.whole().await?
        } else {
            self.streamed().await?
        };
        self.messages
            .extend([question, message("assistant", &answer)]);
        Ok(())
    }

    async fn whole(&self) -> Result<String, Failure> {
        let reply: Value = self.client.call(ROUTE, &self.request).await?;
        self.output.show(&reply, Value::to_string)?;
        Ok(reply["choices"][0]["message"]["content"]
            .as_str()
            .unwrap_or_default()
            .into())
    }

    async fn streamed(&self) -> Result<String, Failure> {
        let mut events = self.client.post(ROUTE, &self.request).await?;
        let (mut stdout, mut answer) = (io::stdout(), String::new());
        let (on_terminal, mut is_reasoning) = (stdout.is_terminal(), false);
        let is_cut_off = loop {
            let line = events.line().await?;
            let Some(data) = line.strip_prefix(b"data: ") else {
                continue;
            };
            if let Ok(error) = parse::<ErrorBody>(data) {
                break Err(Failure::Refused(error.to_string()));
            }
            let choice = &parse::<Value>(data)?["choices"][0];
            // It goes beside the answer, so that a pipe gets the answer alone.
            let reasoning = choice["delta"]["reasoning_content"].as_str();
            match reasoning {
                Some(more) => write!(io::stderr(), "{}", style(plain(more)).for_stderr().dim())?,
                None if is_reasoning => writeln!(io::stderr(), "\n")?,
                None => {}
            }
            is_reasoning = reasoning.is_some();
            let text = choice["delta"]["content"].as_str().unwrap_or_default();
            answer += text;
            let shown = on_terminal.then(|| plain(text));
            stdout.write_all(shown.as_deref().unwrap_or(text).as_bytes())?;
            stdout.flush()?;
            if let Some(finish) = choice["finish_reason"].as_str() {
                break Ok(finish == "length");
            }
        };
        writeln!(stdout)?;
        if is_cut_off? {
            hint("The answer was cut off by --max-tokens or the model's context.");
        }
        Ok(answer)
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn hint(text: &str) {
    eprintln!("{}", style(text).for_stderr().dim());
}
