"""Encodes and sends the bodies of tunnel calls, for requests that PyODPS's writers never make."""

import io

from odps.tunnel.io.writer import BaseRecordWriter


class RetainedBuffer(io.BytesIO):
    def close(self):
        """Keeps the content readable after its writer is closed."""


def encode_records(session, rows):
    """Returns `rows`, which have a value for each column of `session.schema`, with their footer."""
    output = RetainedBuffer()
    writer = BaseRecordWriter(session.schema, output)
    for row in rows:
        record = session.new_record()
        for index, value in enumerate(row):
            record[index] = value
        writer.write(record)
    writer.close()
    return output.getvalue()


def put_body(server, path, body, retry_id=None, **parameters):
    """Sends `body` once to `path`, which is relative to the project's tables."""
    url = f"{server.url}/projects/default/tables/{path}"
    headers = {"odps-tunnel-retry-trace-id": retry_id} if retry_id else {}
    return server.odps.rest.put(url, data=body, params=parameters, headers=headers)


def interrupt_body(body):
    """Yields `body` as a chunk, and then makes the client close its connection."""
    yield body
    raise InterruptedBodyError


class InterruptedBodyError(Exception):
    pass
