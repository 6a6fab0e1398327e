"""Reading a rosbag2 sqlite3 database.

The rosbags reader cannot open a truncated database, raises at the first damaged page, and opens
every database as immutable, which omits the messages in an unmerged write-ahead log.
"""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.storage import base

_MAX_MISSING_ROWS = 50_000
"""The number of consecutive unreadable row ids that marks the end of a damaged table."""
_PAGE_SIZE_FIELD = slice(16, 18)


class SqliteFile(base.StorageFile):
    """A .db3 file of any rosbag2 schema version."""

    def _read_index(self) -> Counter[Topic]:
        counts: Counter[Topic] = Counter()
        with self._connect() as database:
            if self._ends_with_partial_page():
                raise EOFError
            rows = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY 1"))
            for topic_id, topic in _read_topics(database).items():
                counts[topic] += rows.get(topic_id, 0)
        return counts

    def _read_by_index(self, topic_names: Collection[str]) -> Iterator[Message]:
        with self._connect() as database:
            all_topics = _read_topics(database)
            topics = {key: topic for key, topic in all_topics.items() if topic.name in topic_names}
            condition = f"topic_id IN ({','.join('?' * len(topics))})"
            # The unary plus bypasses the timestamp index, which `_read_index` has not verified.
            query = f"SELECT id FROM messages WHERE {condition} ORDER BY +timestamp, id"
            for (row_id,) in database.execute(query, list(topics)):
                if message := _read_row(database, row_id, topics):
                    yield message

    def _read_in_order(self) -> Iterator[Message]:
        """Look rows up by id, since a table scan ends at the first damaged page."""
        self.damage, previous_id, previous_message = base.DamageReport(), 0, None
        with self._connect() as database:
            try:
                database.execute("PRAGMA writable_schema = ON")  # tolerates missing pages
                topics = _read_topics(database)
            except sqlite3.DatabaseError:
                return
            for row_id in itertools.count(1):
                if message := _read_row(database, row_id, topics):
                    self.damage.lost_count += row_id - previous_id - 1
                    if previous_message:
                        yield previous_message
                    previous_id, previous_message = row_id, message
                elif row_id - previous_id > _MAX_MISSING_ROWS:
                    break
        # SQLite pads a partial page with zeros, so the last row may be corrupt.
        if previous_message and not self._ends_with_partial_page():
            yield previous_message

    def _ends_with_partial_page(self) -> bool:
        with self.path.open("rb") as file:
            page_size = int.from_bytes(file.read(_PAGE_SIZE_FIELD.stop)[_PAGE_SIZE_FIELD], "big")
        return bool(self.path.stat().st_size % page_size)

    def _connect(self) -> "closing[sqlite3.Connection]":
        # Immutable mode creates no files beside the bag, but would ignore a write-ahead log.
        wal_path = self.path.with_name(f"{self.path.name}-wal")
        is_immutable = not (wal_path.exists() and wal_path.stat().st_size)
        uri = f"{self.path.resolve().as_uri()}?mode=ro&immutable={is_immutable:d}"
        return closing(sqlite3.connect(uri, uri=True))


def _read_row(
    database: sqlite3.Connection, row_id: int, topics: dict[int, Topic]
) -> Message | None:
    """Return the message in a row, or None if the row is absent or damaged."""
    query = "SELECT topic_id, timestamp, data FROM messages WHERE id = ?"
    try:
        row = database.execute(query, (row_id,)).fetchone()
    except sqlite3.OperationalError:  # an I/O failure or a lock, not damage
        raise
    except sqlite3.DatabaseError:
        return None
    if row is None:
        return None
    topic_id, time_ns, data = row
    is_valid = topic_id in topics and isinstance(time_ns, int) and isinstance(data, bytes)
    return Message(topics[topic_id], time_ns, data) if is_valid else None


def _read_topics(database: sqlite3.Connection) -> dict[int, Topic]:
    definitions, topics = {}, {}
    if database.execute("PRAGMA table_info(message_definitions)").fetchone():
        query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
        definitions = dict(database.execute(f"{query} WHERE encoding = 'ros2msg'"))
    cursor = database.execute("SELECT * FROM topics")
    for values in cursor:
        row = dict(zip((column[0] for column in cursor.description), values, strict=True))
        definition = definitions.get(row["type"], "")
        is_latched = base.is_transient_local(row.get("offered_qos_profiles", ""))
        topics[row["id"]] = base.create_topic(row["name"], row["type"], definition, is_latched)
    return topics
