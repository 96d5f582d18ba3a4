//! Runs the user's hook commands so that none exceeds its timeout or overlaps the owner's next
//! hook, even if this process is killed.
//!
//! A hook runs in its own process group under a wrapper shell. The wrapper holds a lock on one file
//! and writes its process id to another. While the lock is held, the hook is running and that id
//! is its process group.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tunnel_runtime::progress::Progress;
use tunnel_types::{Error, Result, bail, error, format_name};

use super::names::hash_to_file_name;

/// The locked file is the wrapper's standard input, which the hook itself does not inherit.
const WRAPPER_SCRIPT: &str = r#"echo $$ || exit; sh -c "$1" </dev/null; exit $?"#;
const OWNER_VARIABLE: &str = "TUNNEL_OWNER";
const LOCK_EXTENSION: &str = "lock";
const OUTPUT_EXTENSION: &str = "out";
const OUTPUT_TAIL_BYTES: u64 = 400;
/// How long an orphaned hook may take to exit after its timeout.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Shell commands that receive the owner's name in `TUNNEL_OWNER`. Each must be idempotent.
#[derive(Clone, Debug)]
pub struct Hooks {
    /// Blocks the owner's writes, and returns once those in flight have finished.
    pub lock: String,
    /// Makes the application use the destination for the owner.
    pub switch: String,
    /// Allows writes again. It may be run for an owner that is not locked.
    pub unlock: String,
    /// A hook that runs longer is killed and counts as failed.
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
pub(super) enum HookKind {
    Lock,
    Switch,
    Unlock,
}

impl Hooks {
    pub(super) fn validate(&self) -> Result<()> {
        // The shell would run an empty command successfully.
        let commands = [&self.lock, &self.switch, &self.unlock];
        if commands.iter().any(|command| command.trim().is_empty()) {
            bail!(
                Invalid,
                "a hook is empty, possibly because a variable is not set; `lock`, `switch` and `unlock` each need a command"
            );
        }
        if self.timeout.is_zero() {
            bail!(Invalid, "`hook_timeout` must be greater than zero");
        }
        Ok(())
    }

    /// Fails with the retryable kind `Unavailable` if the hook fails or times out.
    pub(super) async fn run_hook(
        &self,
        kind: HookKind,
        owner: &str,
        hooks_directory: &Path,
    ) -> Result<()> {
        let (name, command) = match kind {
            HookKind::Lock => ("lock", &self.lock),
            HookKind::Switch => ("switch", &self.switch),
            HookKind::Unlock => ("unlock", &self.unlock),
        };
        let files = HookFiles::new(&hooks_directory.join(hash_to_file_name(owner)));
        let result = run_command(command, owner, &files, self.timeout).await;
        let output = files.read_output_tail().unwrap_or_default();
        files.remove();
        let build_error = |problem: String| {
            let separator = if output.is_empty() { "" } else { ": " };
            error!(Unavailable, "the {name} hook {problem}{separator}{output}")
        };
        match result {
            Ok(Some(status)) if status.success() => Ok(()),
            Ok(Some(status)) => Err(build_error(format!("failed ({status})"))),
            Ok(None) => Err(build_error(format!(
                "was killed after {:?} (see `hook_timeout`)",
                self.timeout
            ))),
            Err(cause) => {
                Err(build_error(format!("could not be run ({cause})")).with_source(cause))
            }
        }
    }

    /// Waits for hooks that an earlier run left running, and kills those that exceed the timeout.
    pub(super) async fn wait_for_orphaned_hooks(
        &self,
        hooks_directory: &Path,
        progress: &Progress,
    ) -> Result<()> {
        let convert_error = |cause| Error::io(hooks_directory.display(), cause);
        let started_at = Instant::now();
        for files in HookFiles::list(hooks_directory).map_err(convert_error)? {
            let lock_file = File::open(&files.lock_path).map_err(convert_error)?;
            if lock_file.try_lock().is_err() {
                progress.send_notice("waiting for a hook that an earlier run left running");
            }
            while lock_file.try_lock().is_err() {
                if started_at.elapsed() > self.timeout + KILL_TIMEOUT {
                    bail!(
                        Conflict,
                        "a hook of an earlier run cannot be killed; terminate the process that has {} open",
                        format_name(files.lock_path.display())
                    );
                }
                if started_at.elapsed() > self.timeout {
                    kill_group(files.read_group_id());
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            files.remove();
        }
        Ok(())
    }
}

/// Returns `None` on timeout. Unless the command succeeds, its whole process group is killed.
async fn run_command(
    command: &str,
    owner: &str,
    files: &HookFiles,
    timeout: Duration,
) -> io::Result<Option<ExitStatus>> {
    let lock_file = File::create(&files.lock_path)?;
    // Unlike a pipe, a file still accepts output after this process has exited.
    let output_file = File::create(&files.output_path)?;
    lock_file.try_lock()?;
    let mut wrapper = Command::new("sh")
        .args(["-c", WRAPPER_SCRIPT, "sh", command])
        .env(OWNER_VARIABLE, owner)
        .stdin(lock_file)
        .stdout(output_file.try_clone()?)
        .stderr(output_file)
        .process_group(0)
        .spawn()?;
    let group_id = wrapper.id();
    let result = tokio::time::timeout(timeout, wrapper.wait()).await;
    let result = result.ok().transpose();
    if !matches!(result, Ok(Some(status)) if status.success()) {
        kill_group(group_id);
        wrapper.wait().await?;
    }
    result
}

fn kill_group(group_id: Option<u32>) {
    // To kill(2), the groups 0 and 1 mean this process's own group and every process.
    let group = group_id
        .filter(|id| *id > 1)
        .and_then(|id| Pid::from_raw(id.try_into().ok()?));
    if let Some(group) = group {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// The files of one running hook.
struct HookFiles {
    lock_path: PathBuf,
    /// The wrapper's process id on the first line, then the hook's output.
    output_path: PathBuf,
}

impl HookFiles {
    fn new(base_path: &Path) -> Self {
        Self {
            lock_path: base_path.with_extension(LOCK_EXTENSION),
            output_path: base_path.with_extension(OUTPUT_EXTENSION),
        }
    }

    fn list(hooks_directory: &Path) -> io::Result<Vec<Self>> {
        let mut hook_files = Vec::new();
        for entry in fs::read_dir(hooks_directory)? {
            let path = entry?.path();
            if path.extension() == Some(LOCK_EXTENSION.as_ref()) {
                hook_files.push(Self::new(&path));
            }
        }
        Ok(hook_files)
    }

    fn read_group_id(&self) -> Option<u32> {
        let mut first_bytes = [0; 16];
        let mut file = File::open(&self.output_path).ok()?;
        let length = file.read(&mut first_bytes).ok()?;
        let text = String::from_utf8_lossy(&first_bytes[..length]);
        let (first_line, _) = text.split_once('\n')?;
        first_line.parse().ok()
    }

    /// Returns the end of the hook's output as one line.
    fn read_output_tail(&self) -> io::Result<String> {
        let mut file = File::open(&self.output_path)?;
        let offset = file.metadata()?.len().saturating_sub(OUTPUT_TAIL_BYTES);
        file.seek(SeekFrom::Start(offset))?;
        let mut tail = Vec::new();
        file.take(OUTPUT_TAIL_BYTES).read_to_end(&mut tail)?;
        let text = String::from_utf8_lossy(&tail);
        let includes_group_id = offset == 0;
        let lines: Vec<_> = text.lines().skip(usize::from(includes_group_id)).collect();
        Ok(lines.join(" ").trim().into())
    }

    fn remove(&self) {
        let _ = fs::remove_file(&self.lock_path);
        let _ = fs::remove_file(&self.output_path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run_lock_hook(command: &str, owner: &str, timeout: Duration) -> Result<()> {
        let directory = tempfile::tempdir().unwrap();
        let hooks = Hooks {
            lock: command.into(),
            switch: "false".into(),
            unlock: "false".into(),
            timeout,
        };
        let result = hooks
            .run_hook(HookKind::Lock, owner, directory.path())
            .await;
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
        result
    }

    #[tokio::test]
    async fn failure_reports_the_output_with_the_owner_unexpanded() {
        let command = r#"echo "$TUNNEL_OWNER"; echo busy >&2; exit 3"#;
        let result = run_lock_hook(command, "a b/$HOME", Duration::from_secs(60)).await;
        let error = result.unwrap_err();
        assert!(error.is_retryable());
        assert_eq!(
            error.message(),
            "the lock hook failed (exit status: 3): a b/$HOME busy"
        );
    }

    #[tokio::test]
    async fn hook_is_killed_at_its_timeout() {
        let result = run_lock_hook("sleep 60", "ann", Duration::from_millis(10)).await;
        assert!(result.unwrap_err().message().contains("killed after 10ms"));
    }

    #[test]
    fn files_of_an_earlier_run_are_found() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("a.lock"), "").unwrap();
        fs::write(directory.path().join("a.out"), "4321\noutput\n").unwrap();
        let hook_files = HookFiles::list(directory.path()).unwrap();
        assert_eq!(hook_files.len(), 1);
        assert_eq!(hook_files[0].read_group_id(), Some(4321));
    }
}
