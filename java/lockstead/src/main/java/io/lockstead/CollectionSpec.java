package io.lockstead;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** A collection to {@linkplain Service#declare declare}, as in a manifest. It is for one thread. */
public final class CollectionSpec {
  private final String name;
  private final Map<String, Object> settings = new HashMap<>(Map.of("lockable", false));
  private final List<Object> indexes = new ArrayList<>();
  private final List<String> publicFields = new ArrayList<>();

  private CollectionSpec(String name) {
    this.name = Objects.requireNonNull(name);
  }

  /** A collection with no indexes and no public fields. */
  public static CollectionSpec named(String name) {
    return new CollectionSpec(name);
  }

  /** Adds an index on fields such as {@code style}, {@code brewery.city} or {@code tags[]}. */
  public CollectionSpec index(String name, String... fields) {
    indexes.add(Map.of("name", name, "fields", List.of(fields), "unique", false));
    return this;
  }

  /** Adds an index that allows each combination of values once. */
  public CollectionSpec uniqueIndex(String name, String... fields) {
    indexes.add(Map.of("name", name, "fields", List.of(fields), "unique", true));
    return this;
  }

  /** Lets other services see these fields. */
  public CollectionSpec publicFields(String... fields) {
    publicFields.addAll(List.of(fields));
    return this;
  }

  /** Makes every writer take a document's lock first. */
  public CollectionSpec lockable() {
    settings.put("lockable", true);
    return this;
  }

  /** Keeps its documents in a physical collection that types share, marked by a field's value. */
  public CollectionSpec typeIn(String source, String tagField, String tagValue) {
    settings.put("source", Objects.requireNonNull(source));
    settings.put("tag", Map.of("field", tagField, "value", tagValue));
    return this;
  }

  String name() {
    return name;
  }

  Map<String, Object> arguments() {
    Map<String, Object> arguments = new HashMap<>(settings);
    arguments.putAll(Map.of("name", name, "indexes", indexes, "public", publicFields));
    return arguments;
  }
}
