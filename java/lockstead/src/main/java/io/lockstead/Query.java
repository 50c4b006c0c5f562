package io.lockstead;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.function.Consumer;

/**
 * A query that is ready to run, with the same answer on every store. Each method runs it afresh,
 * and can be interrupted.
 */
public final class Query {
  private final Statement statement;
  private final Json json;

  Query(Statement statement) {
    this.statement = statement;
    this.json = statement.service().store.json;
  }

  /** The same query with a value for {@code $name}. Pass users' text only as such values. */
  public Query bind(String name, Object value) {
    return new Query(statement.bind(name, value));
  }

  /** Every row. */
  public <T> List<T> list(Class<T> type) {
    List<T> rows = new ArrayList<>();
    forEach(type, rows::add);
    return rows;
  }

  /** The first row, unless it is null, as a {@code RAW} sum of nothing is. */
  public <T> Optional<T> first(Class<T> type) {
    List<T> rows = new ArrayList<>();
    read(type, true, rows::add);
    return rows.isEmpty() ? Optional.empty() : Optional.ofNullable(rows.get(0));
  }

  /** Gives each row to {@code action}. Only a sort holds more than a chunk of them in memory. */
  public <T> void forEach(Class<T> type, Consumer<? super T> action) {
    read(type, false, action);
  }

  /** Up to {@code size} rows: the first if {@code cursor} is null, or those after its page. */
  public <T> Page<T> page(Class<T> type, int size, String cursor) {
    Request request = reading("Page", type).with("size", size).with("cursor", cursor);
    Reply reply = Calls.runInterruptibly(request);
    Optional<String> next = Optional.ofNullable(reply.next(String.class));
    List<T> rows = new ArrayList<>();
    while (reply.hasNext()) {
      rows.add(json.read(reply.nextText(), type));
    }
    return new Page<>(rows, next);
  }

  /** How many documents meet the condition, whatever {@code LIMIT} and {@code OFFSET} say. */
  public long count() {
    return Calls.runInterruptibly(statement.request("Count")).next(Long.class);
  }

  /** Deletes the documents behind the rows, one by one, and returns how many. */
  public long delete() {
    return Calls.runInterruptibly(statement.request("DeleteMatches")).next(Long.class);
  }

  /** No cursor outlives this, since one that was forgotten would hold up other queries. */
  private <T> void read(Class<T> type, boolean onlyOne, Consumer<? super T> action) {
    Request next = reading("FirstRows", type).with("only_one", onlyOne);
    Long cursor = null;
    try {
      do {
        Reply chunk = Calls.runInterruptibly(next);
        cursor = chunk.next(Long.class);
        while (chunk.hasNext()) {
          action.accept(json.read(chunk.nextText(), type));
        }
        next = new Request("NextRows").with("cursor", cursor).deep();
      } while (cursor != null);
    } finally {
      if (cursor != null) {
        Handles.forget(cursor);
      }
    }
  }

  private Request reading(String operation, Class<?> type) {
    return statement.request(operation).with("with_key", json.wantsKey(type));
  }
}
