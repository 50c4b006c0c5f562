package io.lockstead;

import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.databind.DeserializationContext;
import com.fasterxml.jackson.databind.JsonDeserializer;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.JsonSerializer;
import com.fasterxml.jackson.databind.SerializerProvider;
import com.fasterxml.jackson.databind.module.SimpleModule;
import java.io.IOException;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.time.Instant;
import java.time.OffsetDateTime;
import java.util.Base64;
import java.util.Date;
import java.util.Map;
import java.util.function.Function;
import org.bson.types.ObjectId;

/** Maps Java's types to the BSON types that JSON lacks, as MongoDB's own driver does. */
final class ExtendedJson {
  private ExtendedJson() {}

  @SuppressWarnings("JavaUtilDate") // Applications' classes have them.
  static SimpleModule module() {
    SimpleModule module = new SimpleModule("Lockstead");
    add(module, Instant.class, ExtendedJson::fromInstant, ExtendedJson::toInstant);
    add(
        module,
        Date.class,
        date -> fromInstant(Instant.ofEpochMilli(date.getTime())),
        json -> Date.from(toInstant(json)));
    add(module, BigDecimal.class, ExtendedJson::fromDecimal, ExtendedJson::toDecimal);
    add(
        module,
        BigInteger.class,
        number -> number.bitLength() < Long.SIZE ? number.longValue() : fromDecimal(number),
        json -> toDecimal(json).toBigIntegerExact());
    add(module, byte[].class, ExtendedJson::fromBytes, ExtendedJson::toBytes);
    if (ExtendedJson.class.getResource("/org/bson/types/ObjectId.class") != null) {
      ObjectIds.addTo(module);
    }
    return module;
  }

  /** A class of its own, since the driver is optional. */
  private static final class ObjectIds {
    static void addTo(SimpleModule module) {
      add(
          module,
          ObjectId.class,
          id -> Map.of("$oid", id.toHexString()),
          json -> new ObjectId(unwrap(json, "$oid").asText()));
    }
  }

  private static Object fromInstant(Instant instant) {
    return Map.of("$date", Map.of("$numberLong", Long.toString(instant.toEpochMilli())));
  }

  private static Instant toInstant(JsonNode json) {
    JsonNode date = unwrap(json, "$date");
    return date.isTextual()
        ? OffsetDateTime.parse(date.asText()).toInstant()
        : Instant.ofEpochMilli(Long.parseLong(unwrap(date, "$numberLong").asText()));
  }

  private static Object fromDecimal(Number number) {
    return Map.of("$numberDecimal", number.toString());
  }

  private static BigDecimal toDecimal(JsonNode json) {
    return new BigDecimal(unwrap(json, "$numberDecimal").asText());
  }

  private static Object fromBytes(byte[] bytes) {
    String text = Base64.getEncoder().encodeToString(bytes);
    return Map.of("$binary", Map.of("base64", text, "subType", "00"));
  }

  private static byte[] toBytes(JsonNode json) {
    return Base64.getDecoder().decode(unwrap(unwrap(json, "$binary"), "base64").textValue());
  }

  /** Other programs store such values as plain text or numbers, which are read too. */
  private static JsonNode unwrap(JsonNode json, String marker) {
    return json.has(marker) ? json.get(marker) : json;
  }

  private static <T> void add(
      SimpleModule module, Class<T> type, Function<T, Object> write, Function<JsonNode, T> read) {
    module.addSerializer(
        type,
        new JsonSerializer<T>() {
          @Override
          public void serialize(T value, JsonGenerator output, SerializerProvider provider)
              throws IOException {
            // The application's mapper may have settings that would change these few fields.
            output.writeRawValue(Json.PLAIN.write(write.apply(value)).rawValue().toString());
          }
        });
    module.addDeserializer(
        type,
        new JsonDeserializer<T>() {
          @Override
          public T deserialize(JsonParser input, DeserializationContext context)
              throws IOException {
            JsonNode json = context.readTree(input);
            try {
              return read.apply(json);
            } catch (RuntimeException cause) {
              return context.reportInputMismatch(type, "that is no %s", type.getSimpleName());
            }
          }
        });
  }
}
