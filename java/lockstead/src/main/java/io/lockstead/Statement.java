package io.lockstead;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * Some SQL++ with its parameters and fences.
 *
 * @param collection if there is one, the text is only a condition, and rows are whole documents
 */
record Statement(
    Service service,
    String collection,
    String text,
    Map<String, Object> parameters,
    List<Object> fences) {

  static Statement of(
      Service service, String collection, String text, List<Object> fences, Object[] values) {
    Map<String, Object> parameters = new HashMap<>();
    for (int place = 0; place < values.length; place++) {
      parameters.put(Integer.toString(place + 1), service.store.json.write(values[place]));
    }
    return new Statement(service, collection, Objects.requireNonNull(text), parameters, fences);
  }

  Statement bind(String name, Object value) {
    Map<String, Object> all = new HashMap<>(parameters);
    all.put(Objects.requireNonNull(name), service.store.json.write(value));
    return new Statement(service, collection, text, all, fences);
  }

  Statement fenced(Fence fence) {
    List<Object> all = new ArrayList<>(fences);
    all.add(fence.reference);
    return new Statement(service, collection, text, parameters, all);
  }

  Request request(String operation) {
    Map<String, Object> statement = new HashMap<>();
    statement.put("service", service.reference);
    statement.put("collection", collection);
    statement.put("text", text);
    statement.put("parameters", parameters);
    statement.put("fences", fences);
    return new Request(operation).with("statement", statement).deep();
  }
}
