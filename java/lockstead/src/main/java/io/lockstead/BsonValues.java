package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.JsonNodeFactory;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.fasterxml.jackson.databind.node.TextNode;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.time.Instant;
import java.time.temporal.Temporal;
import java.util.Base64;
import java.util.Date;
import java.util.Set;

/** Between Java's values and Extended JSON, which marks the BSON types that JSON lacks. */
final class BsonValues {
  private static final int MAX_DECIMAL_DIGITS = 34;

  /** By name, since neither the driver nor java.sql need be there. */
  private static final Set<String> MARKED_TYPES =
      Set.of(
          "java.time.Instant",
          "java.util.Date",
          "java.sql.Date",
          "java.sql.Timestamp",
          "java.math.BigDecimal",
          "java.math.BigInteger",
          "java.lang.Double",
          "java.lang.Float",
          "double",
          "float",
          byte[].class.getName(),
          "org.bson.types.ObjectId");

  private BsonValues() {}

  /** Whether a value of this type may be written with a mark. */
  static boolean isWritten(Class<?> type) {
    return MARKED_TYPES.contains(type.getName());
  }

  /** Whether a marked value can be read into this type. */
  static boolean isRead(Class<?> type) {
    return isWritten(type) || Temporal.class.isAssignableFrom(type);
  }

  /** The marked form of a value of such a type, or null if plain JSON holds it exactly. */
  @SuppressWarnings("JavaUtilDate") // Applications' classes have them.
  static JsonNode marked(Object value) {
    if (value instanceof Instant instant) {
      return date(instant.toEpochMilli());
    } else if (value instanceof Date date) {
      return date(date.getTime());
    } else if (value instanceof BigDecimal number) {
      return decimal(number);
    } else if (value instanceof BigInteger number) {
      return number.bitLength() < Long.SIZE ? null : decimal(new BigDecimal(number));
    } else if (value instanceof Number number) {
      return Double.isFinite(number.doubleValue()) ? null : text("$numberDouble", number);
    } else if (value instanceof byte[] bytes) {
      String base64 = Base64.getEncoder().encodeToString(bytes);
      return object().set("$binary", text("base64", base64).put("subType", "00"));
    }
    return text("$oid", value);
  }

  /** The text that a marked value stands for. Anything else stays as it is. */
  static JsonNode plain(JsonNode json) {
    JsonNode milliseconds = json.at("/$date/$numberLong");
    if (milliseconds.isTextual()) {
      return TextNode.valueOf(Instant.ofEpochMilli(milliseconds.asLong()).toString());
    }
    return Set.of("/$date", "/$numberDecimal", "/$numberDouble", "/$oid", "/$binary/base64")
        .stream()
        .map(json::at)
        .filter(JsonNode::isTextual)
        .findAny()
        .orElse(json);
  }

  private static JsonNode date(long milliseconds) {
    return object().set("$date", text("$numberLong", milliseconds));
  }

  private static JsonNode decimal(BigDecimal number) {
    if (number.stripTrailingZeros().precision() > MAX_DECIMAL_DIGITS) {
      throw new InvalidException(
          "a decimal has at most " + MAX_DECIMAL_DIGITS + " digits; round it, or store it as text");
    }
    return text("$numberDecimal", number);
  }

  private static ObjectNode text(String name, Object value) {
    return object().put(name, value.toString());
  }

  private static ObjectNode object() {
    return JsonNodeFactory.instance.objectNode();
  }
}
