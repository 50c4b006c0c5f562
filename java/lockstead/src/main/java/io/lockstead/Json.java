package io.lockstead;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.BeanDescription;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.SerializationFeature;
import com.fasterxml.jackson.databind.util.RawValue;
import com.fasterxml.jackson.datatype.jdk8.Jdk8Module;
import com.fasterxml.jackson.datatype.jsr310.JavaTimeModule;
import java.io.IOException;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;

/** A Jackson mapper whose failures are Lockstead's. */
final class Json {
  /** For Lockstead's own requests and replies. */
  static final Json PLAIN =
      new Json(new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES));

  private final ObjectMapper mapper;
  private final Map<Class<?>, Boolean> hasKey = new ConcurrentHashMap<>();

  private Json(ObjectMapper mapper) {
    this.mapper = mapper;
  }

  /** For the application's values. */
  static Json forValues(Consumer<ObjectMapper> configure) {
    ObjectMapper mapper =
        new ObjectMapper()
            .registerModules(new Jdk8Module(), new JavaTimeModule(), ExtendedJson.module())
            .disable(SerializationFeature.WRITE_DATES_AS_TIMESTAMPS)
            .enable(SerializationFeature.WRITE_DATES_WITH_ZONE_ID)
            .disable(DeserializationFeature.ADJUST_DATES_TO_CONTEXT_TIME_ZONE)
            .disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);
    configure.accept(mapper);
    return new Json(mapper);
  }

  byte[] toBytes(Object value) {
    try {
      return mapper.writeValueAsBytes(value);
    } catch (JsonProcessingException cause) {
      String fault = "a value cannot be written as JSON: " + cause.getOriginalMessage();
      throw new InvalidException(fault).causedBy(cause);
    }
  }

  /** A value as this mapper writes it, to be put into a request. */
  RawValue write(Object value) {
    // By way of bytes, where half of a surrogate pair is escaped and so can be refused.
    return new RawValue(new String(toBytes(value), UTF_8));
  }

  Object key(Object key) {
    return Objects.requireNonNull(key, "key") instanceof String ? key : write(key);
  }

  <T> T read(byte[] text, Class<T> type) {
    try {
      return mapper.readValue(text, type);
    } catch (IOException cause) {
      throw misfit(type, cause);
    }
  }

  <T> T read(JsonNode tree, Class<T> type) {
    try {
      return mapper.treeToValue(tree, type);
    } catch (IOException | IllegalArgumentException cause) {
      throw misfit(type, cause);
    }
  }

  /** Whether a type has a property for the document's key, or a subtype of it may. */
  boolean wantsKey(Class<?> type) {
    return hasKey.computeIfAbsent(type, this::mayHaveKey);
  }

  private boolean mayHaveKey(Class<?> type) {
    BeanDescription bean = mapper.getDeserializationConfig().introspect(mapper.constructType(type));
    return bean.getClassAnnotations().has(JsonTypeInfo.class)
        || bean.findProperties().stream().anyMatch(property -> property.getName().equals("_id"));
  }

  private static LocksteadException misfit(Class<?> type, Exception cause) {
    String fault = "the value does not fit " + type.getName() + ": " + cause.getMessage();
    return new InvalidException(fault).causedBy(cause);
  }
}
