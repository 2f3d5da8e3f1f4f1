//! A harness that runs several read-only sub-agents on a repository concurrently.
//!
//!     cargo run --example read_only_sub_agent -- 'git log --oneline -3' 'cat .env' 'touch new-file'

use sandrun::{Action, Answer, Sandbox};
use std::process::Stdio;

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    sandrun::init();
    let sandbox = Sandbox::builder(".").profile("read-only").deny("Read(.env*)").ask("Read(*.sql)").load()?;

    // A harness would put this in the model's prompt.
    let decision = sandbox.decide(Action::Read(".env".as_ref()))?;
    println!("{} .env: {}", decision.verdict.name(), decision.reason);

    let run_task = |task: &str| {
        let mut command = sandbox.command_asking("sh", |request| match request.target.ends_with("/schema.sql") {
            true => Answer::Once,
            false => Answer::No,
        })?;
        let output = command.args(["-c", task]).stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
        println!("{task}: {}, {:?}", output.status, String::from_utf8_lossy(&output.stdout));
        Ok(())
    };
    let tasks: Vec<String> = std::env::args().skip(1).collect();
    std::thread::scope(|scope| {
        let workers: Vec<_> = tasks.iter().map(|task| scope.spawn(|| run_task(task))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}
