package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** The tasks of a run. Each setting returns a new one. */
public final class Graph {
  final Map<String, Object> fields;

  private Graph(Map<String, Object> fields) {
    this.fields = fields;
  }

  /** A graph of these tasks, in any order. */
  public static Graph of(Task... tasks) {
    return of(List.of(tasks));
  }

  /** The same from a list. */
  public static Graph of(List<Task> tasks) {
    return new Graph(Map.of("tasks", tasks.stream().map(task -> task.fields).toList()));
  }

  /** Reads a workflow file, which is TOML or JSON. */
  public static Graph read(Path file) {
    return from(new Request("ReadGraph").with("file", file.toString()));
  }

  /** The same from a file's text. */
  public static Graph parse(String text) {
    return from(new Request("ReadGraph").with("text", Objects.requireNonNull(text)));
  }

  /** What every task sees beside its own input. */
  public Graph input(Object input) {
    return with("input", input);
  }

  /** How long the run is kept once it has ended; 7 days by default. */
  public Graph keep(Duration keep) {
    return with("keep", text(keep));
  }

  /** No task starts before this time. */
  public Graph startAt(Instant time) {
    return with("start_at", time.toString());
  }

  Object write(Json json) {
    return json.write(fields);
  }

  /** A duration as a workflow file has it. */
  static String text(Duration duration) {
    if (duration.isNegative()) {
      throw new InvalidException("a duration in a graph cannot be negative");
    }
    return duration.toSeconds() + "s " + duration.toNanosPart() + "ns";
  }

  private static Graph from(Request request) {
    Map<String, Object> fields = new HashMap<>();
    JsonNode graph = Calls.run(request.deep()).next(JsonNode.class);
    graph.properties().forEach(field -> fields.put(field.getKey(), field.getValue()));
    return new Graph(fields);
  }

  private Graph with(String field, Object value) {
    Map<String, Object> changed = new HashMap<>(fields);
    changed.put(field, Objects.requireNonNull(value, field));
    return new Graph(changed);
  }
}
