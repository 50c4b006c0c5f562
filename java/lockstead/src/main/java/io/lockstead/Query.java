package io.lockstead;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.function.Consumer;

/**
 * A query that is ready to run, with the same answer on every store. Each method runs it afresh,
 * and can be interrupted.
 */
public final class Query {
  private final Service service;

  /** If there is one, the text is only a condition, and rows are whole documents. */
  private final String collection;

  private final String text;
  private final List<Object> fences;
  private final Map<String, Object> parameters = new HashMap<>();

  Query(Service service, String collection, String text, List<Object> fences) {
    this.service = service;
    this.collection = collection;
    this.text = Objects.requireNonNull(text);
    this.fences = fences;
  }

  /** The same query with a value for {@code $name}. Pass users' text only as such values. */
  public Query bind(String name, Object value) {
    Query bound = new Query(service, collection, text, fences);
    bound.parameters.putAll(parameters);
    bound.parameters.put(Objects.requireNonNull(name), service.store.json.write(value));
    return bound;
  }

  /** Every row. */
  public <T> List<T> list(Class<T> type) {
    List<T> rows = new ArrayList<>();
    forEach(type, rows::add);
    return rows;
  }

  /** The first row. */
  public <T> Optional<T> first(Class<T> type) {
    List<T> rows = new ArrayList<>();
    read(type, true, rows::add);
    return rows.stream().findFirst();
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
      rows.add(service.store.json.read(reply.nextText(), type));
    }
    return new Page<>(rows, next);
  }

  /** How many documents meet the condition, whatever {@code LIMIT} and {@code OFFSET} say. */
  public long count() {
    return Calls.runInterruptibly(request("Count")).next(Long.class);
  }

  /** Deletes the documents behind the rows, one by one, and returns how many. */
  public long delete() {
    return Calls.runInterruptibly(request("DeleteMatches")).next(Long.class);
  }

  /** Only for a query that nobody else has yet. */
  Query bindInOrder(Object[] values) {
    for (int place = 0; place < values.length; place++) {
      parameters.put(Integer.toString(place + 1), service.store.json.write(values[place]));
    }
    return this;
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
          action.accept(service.store.json.read(chunk.nextText(), type));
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
    return request(operation).with("with_key", service.store.json.wantsKey(type));
  }

  private Request request(String operation) {
    Map<String, Object> statement = new HashMap<>();
    statement.put("service", service.reference);
    statement.put("collection", collection);
    statement.put("text", text);
    statement.put("parameters", parameters);
    statement.put("fences", fences);
    return new Request(operation).with("statement", statement).deep();
  }
}
