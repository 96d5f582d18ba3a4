//! The control flow of a stream of text: create the table, open the channel, and run the input
//! thread beside the committer.

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tunnel_formats::Format;
use tunnel_formats::input::{InputState, ReadContext, TextSample};
use tunnel_runtime::{cpu, run_blocking};
use tunnel_types::{Error, ErrorKind, Result, Target, bail, error};

use super::bad_records::BadRecordFile;
use super::chunk_sender::{ChunkSender, READ_BYTES};
use super::committer::Committer;
use super::create::{collect_sample, create_table};
use super::follow::{
    POLL_INTERVAL, follow_file, format_missing_file_notice, validate_followed_path,
};
use super::input_file::InputFile;
use super::options::TextStreamOptions;
use super::position::StoredPosition;
use super::result::{TextStreamError, TextStreamResult};
use super::stdin::{STDIN_NAME, StdinReader, stream_stdin};
use crate::description::describe_table;
use crate::stream::StreamWriter;
use crate::transport::Transport;

pub(crate) async fn stream_text(
    transport: &Arc<Transport>,
    target: &Target,
    options: &TextStreamOptions,
) -> Result<TextStreamResult, TextStreamError> {
    let mut committed = TextStreamResult::default();
    let stream = run_stream(transport, target, options, &mut committed);
    match stream.boxed().await {
        Ok(()) => Ok(committed),
        Err(error) => Err(TextStreamError {
            error: add_whole_line_advice(error, options, &committed),
            committed: committed.into(),
        }),
    }
}

/// Extends an error in plain text whose first line was detected as the header of a new table, since
/// that line may be a log entry that happens to contain a delimiter.
fn add_whole_line_advice(
    error: Error,
    options: &TextStreamOptions,
    committed: &TextStreamResult,
) -> Error {
    let created_schema = committed.created_schema.as_ref();
    let is_split_by_default = options.resolve_format() == Format::Text
        && options.text.names.is_empty()
        && options.text.field_delimiter.is_none()
        && created_schema.is_some_and(|schema| schema.columns.len() > 1);
    if !is_split_by_default || error.kind() != ErrorKind::BadData {
        return error;
    }
    let message =
        format!("{error}; to store each line as one value, create a new table with `names=line`");
    error.with_message(message)
}

async fn run_stream(
    transport: &Arc<Transport>,
    target: &Target,
    options: &TextStreamOptions,
    committed: &mut TextStreamResult,
) -> Result<()> {
    options.validate()?;
    let job = &options.job;
    let context = options.create_read_context();
    let mut input = TextInput::new(options)?;
    // The lock precedes the channel, so that a stream that cannot start fences no other.
    let mut bad_file = lock_bad_file(target, options)?;
    if let Some(create) = &options.create
        && !has_table(transport, target).await?
    {
        let sample;
        (input, sample) = input.read_sample(options, &context).await?;
        let Some(sample) = sample else {
            return Ok(());
        };
        committed.created_schema =
            create_table(transport, target, sample, create, &context, job).await?;
    }
    let writer = StreamWriter::open(transport, target, &options.build_stream_options()).await?;
    target.validate_uploaded_values(writer.schema())?;
    if let Some(mut file) = bad_file.take() {
        let offset = writer.offset();
        let undo = move || file.remove_uncommitted(offset).map(|()| file);
        bad_file = Some(run_blocking(undo).await?);
    }

    let (event_sender, events) = mpsc::channel(2 * cpu::get_thread_count() + 2);
    let sender = ChunkSender {
        events: event_sender,
        format: options.resolve_format(),
        destination: writer.destination().clone(),
        context: context.clone(),
        job: job.clone(),
    };
    let position = StoredPosition::parse(writer.initial_position());
    let is_new_channel = writer.offset() == 0;
    let reading = spawn_thread(move || input.send_chunks(position, is_new_channel, &sender));
    let mut committer = Committer::new(&writer, options, context, bad_file);
    let input_result = match committer.append_input(events).await {
        Ok(()) => reading.await,
        Err(error) => Err(error),
    };
    let commit_result = committer.finish().await;
    *committed = TextStreamResult {
        created_schema: committed.created_schema.take(),
        ..committer.build_result()
    };
    // A failed commit comes first, since it concerns earlier records than an error in the input.
    commit_result.and(input_result)
}

fn lock_bad_file(target: &Target, options: &TextStreamOptions) -> Result<Option<BadRecordFile>> {
    let Some(path) = options.resolve_bad_file()? else {
        return Ok(None);
    };
    let channel = options.channel.as_ref();
    let channel = channel.map(|name| format!("{} {name}", target.table));
    let render_message = options.render_message.clone();
    BadRecordFile::lock(path, channel, render_message, options.job.progress.clone()).map(Some)
}

async fn has_table(transport: &Arc<Transport>, target: &Target) -> Result<bool> {
    match describe_table(transport, &target.table.clone().into()).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|_| true),
    }
}

/// Unlike a blocking task, a thread that waits for input does not delay the runtime's shutdown.
fn spawn_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || drop(sender.send(cpu::catch_panic(work))));
    receiver.map(|received| {
        received.map_err(|cause| {
            error!(Internal, "the input thread stopped without a result").with_source(cause)
        })?
    })
}

enum TextInput {
    File(PathBuf),
    Stdin {
        /// Started on first use, so that a stream that cannot open consumes no input.
        reader: Option<StdinReader>,
        /// The bytes that were read for a new table's schema.
        sample: Vec<u8>,
    },
}

impl TextInput {
    fn new(options: &TextStreamOptions) -> Result<Self> {
        match &options.follow {
            Some(path) => validate_followed_path(path).map(|()| Self::File(path.clone())),
            None => Ok(Self::Stdin {
                reader: None,
                sample: Vec::new(),
            }),
        }
    }

    /// Waits for the first records. The sample is `None` if the stream is cancelled before any.
    async fn read_sample(
        mut self,
        options: &TextStreamOptions,
        context: &Arc<ReadContext>,
    ) -> Result<(Self, Option<TextSample>)> {
        let format = options.resolve_format();
        let context = context.clone();
        let mut job = options.job.clone();
        job.cancellation = job.cancellation.child_token();
        // Ends the thread if this future is dropped.
        let _guard = job.cancellation.clone().drop_guard();
        spawn_thread(move || {
            let mut sample = match &self {
                Self::File(path) => TextSample::new(&path.to_string_lossy(), format),
                Self::Stdin { .. } => TextSample::new(STDIN_NAME, format),
            };
            let read_bytes = |bytes: &mut Vec<u8>| self.extend_sample(bytes, &context);
            let has_rows = collect_sample(&mut sample, &context, &job, read_bytes)?;
            Ok((self, has_rows.then_some(sample)))
        })
        .await
    }

    fn extend_sample(&mut self, bytes: &mut Vec<u8>, context: &ReadContext) -> Result<InputState> {
        match self {
            Self::File(path) => {
                let new_bytes = match InputFile::open(path)? {
                    Some(file) => file.read_range(bytes.len() as u64, READ_BYTES)?,
                    None => {
                        let notices = &context.notices;
                        notices.emit_once("missing_file", || format_missing_file_notice(path));
                        Vec::new()
                    }
                };
                bytes.extend(&new_bytes);
                if new_bytes.len() == READ_BYTES {
                    return Ok(InputState::Ready);
                }
                std::thread::sleep(POLL_INTERVAL);
                Ok(InputState::Idle)
            }
            Self::Stdin { reader, sample } => {
                let reader = reader.get_or_insert_with(StdinReader::spawn);
                reader.read_bytes(|new_bytes| {
                    bytes.extend(new_bytes);
                    sample.extend(new_bytes);
                })
            }
        }
    }

    /// Blocks the thread until the input ends or the stream stops.
    fn send_chunks(
        self,
        position: Option<StoredPosition>,
        is_new_channel: bool,
        sender: &ChunkSender,
    ) -> Result<()> {
        let (file_position, stdin_position) = match (&self, position) {
            _ if is_new_channel => (None, None),
            (Self::File(_), Some(StoredPosition::File(position))) => (Some(position), None),
            (Self::Stdin { .. }, Some(StoredPosition::Stdin(position))) => (None, Some(position)),
            (_, position) => {
                let source = match position {
                    Some(StoredPosition::File(_)) => "a followed file",
                    Some(StoredPosition::Stdin(_)) => STDIN_NAME,
                    None => "another program",
                };
                bail!(
                    Conflict,
                    "the offset of `channel` belongs to {source}; use another `channel`, or run `tunnel channel drop`"
                );
            }
        };
        match self {
            Self::File(path) => follow_file(&path, file_position, sender),
            Self::Stdin { reader, sample } => {
                let reader = reader.unwrap_or_else(StdinReader::spawn);
                stream_stdin(&reader, sample, stdin_position, sender)
            }
        }
    }
}
