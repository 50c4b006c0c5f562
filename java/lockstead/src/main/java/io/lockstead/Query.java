package io.lockstead;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;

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
    try (Stream<T> rows = stream(type)) {
      return rows.toList();
    }
  }

  /** The first row. */
  public <T> Optional<T> first(Class<T> type) {
    return new Rows<>(firstRows(type, true), service.store.json, type).stream().findFirst();
  }

  /** Streams the rows, a chunk at a time. Close the stream unless you read it to its end. */
  public <T> Stream<T> stream(Class<T> type) {
    return new Rows<>(firstRows(type, false), service.store.json, type).stream();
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

  private Reply firstRows(Class<?> type, boolean onlyOne) {
    return Calls.runInterruptibly(reading("FirstRows", type).with("only_one", onlyOne));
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
