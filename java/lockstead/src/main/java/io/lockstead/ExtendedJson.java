package io.lockstead;

import com.fasterxml.jackson.annotation.JsonFormat;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.databind.BeanDescription;
import com.fasterxml.jackson.databind.BeanProperty;
import com.fasterxml.jackson.databind.DeserializationConfig;
import com.fasterxml.jackson.databind.DeserializationContext;
import com.fasterxml.jackson.databind.JsonDeserializer;
import com.fasterxml.jackson.databind.JsonMappingException;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.JsonSerializer;
import com.fasterxml.jackson.databind.SerializationConfig;
import com.fasterxml.jackson.databind.SerializerProvider;
import com.fasterxml.jackson.databind.deser.BeanDeserializerModifier;
import com.fasterxml.jackson.databind.deser.std.DelegatingDeserializer;
import com.fasterxml.jackson.databind.deser.std.FromStringDeserializer;
import com.fasterxml.jackson.databind.jsontype.TypeSerializer;
import com.fasterxml.jackson.databind.module.SimpleModule;
import com.fasterxml.jackson.databind.ser.BeanSerializerModifier;
import com.fasterxml.jackson.databind.ser.ContextualSerializer;
import com.fasterxml.jackson.databind.ser.std.ToStringSerializer;
import com.fasterxml.jackson.databind.type.ArrayType;
import java.io.IOException;
import org.bson.types.ObjectId;

/** Wraps Jackson's own mapping of the types that have a {@linkplain BsonValues BSON form}. */
final class ExtendedJson {
  private ExtendedJson() {}

  static SimpleModule module() {
    SimpleModule module = new SimpleModule("Lockstead");
    module.setSerializerModifier(new Serializers()).setDeserializerModifier(new Deserializers());
    if (ExtendedJson.class.getResource("/org/bson/types/ObjectId.class") != null) {
      ObjectIds.addTo(module);
    }
    return module;
  }

  /** A class of its own, since the driver is optional. */
  private static final class ObjectIds extends FromStringDeserializer<ObjectId> {
    private static final long serialVersionUID = 1;

    ObjectIds() {
      super(ObjectId.class);
    }

    static void addTo(SimpleModule module) {
      module.addSerializer(ObjectId.class, ToStringSerializer.instance);
      module.addDeserializer(ObjectId.class, new ObjectIds());
    }

    @Override
    protected ObjectId _deserialize(String text, DeserializationContext context) {
      return new ObjectId(text);
    }
  }

  private static final class Serializers extends BeanSerializerModifier {
    private static final long serialVersionUID = 1;

    @Override
    public JsonSerializer<?> modifySerializer(
        SerializationConfig config, BeanDescription type, JsonSerializer<?> usual) {
      return BsonValues.isWritten(type.getBeanClass()) ? new Writer(usual) : usual;
    }

    @Override
    public JsonSerializer<?> modifyArraySerializer(
        SerializationConfig config,
        ArrayType array,
        BeanDescription type,
        JsonSerializer<?> usual) {
      return modifySerializer(config, type, usual);
    }
  }

  private static final class Deserializers extends BeanDeserializerModifier {
    private static final long serialVersionUID = 1;

    @Override
    public JsonDeserializer<?> modifyDeserializer(
        DeserializationConfig config, BeanDescription type, JsonDeserializer<?> usual) {
      return BsonValues.isRead(type.getBeanClass()) ? new Reader(usual) : usual;
    }

    @Override
    public JsonDeserializer<?> modifyArrayDeserializer(
        DeserializationConfig config,
        ArrayType array,
        BeanDescription type,
        JsonDeserializer<?> usual) {
      return modifyDeserializer(config, type, usual);
    }
  }

  /** Leaves a value to Jackson if it has a format or a type id of its own. */
  private static final class Writer extends JsonSerializer<Object> implements ContextualSerializer {
    private final JsonSerializer<Object> usual;

    @SuppressWarnings("unchecked") // Jackson gives it only values of its own type.
    Writer(JsonSerializer<?> usual) {
      this.usual = (JsonSerializer<Object>) usual;
    }

    @Override
    public JsonSerializer<?> createContextual(SerializerProvider provider, BeanProperty property)
        throws JsonMappingException {
      JsonSerializer<?> adapted = provider.handleSecondaryContextualization(usual, property);
      JsonFormat.Value format =
          property == null
              ? JsonFormat.Value.empty()
              : property.findPropertyFormat(provider.getConfig(), property.getType().getRawClass());
      return format.hasPattern() || format.hasShape() ? adapted : new Writer(adapted);
    }

    @Override
    public void serialize(Object value, JsonGenerator output, SerializerProvider provider)
        throws IOException {
      JsonNode marked = BsonValues.marked(value);
      if (marked == null) {
        usual.serialize(value, output, provider);
      } else {
        marked.serialize(output, provider);
      }
    }

    @Override
    public void serializeWithType(
        Object value, JsonGenerator output, SerializerProvider provider, TypeSerializer type)
        throws IOException {
      usual.serializeWithType(value, output, provider, type);
    }
  }

  /** Gives Jackson the text of a BSON value. Plain text and numbers go to it as they are. */
  private static final class Reader extends DelegatingDeserializer {
    private static final long serialVersionUID = 1;

    Reader(JsonDeserializer<?> usual) {
      super(usual);
    }

    @Override
    protected JsonDeserializer<?> newDelegatingInstance(JsonDeserializer<?> usual) {
      return new Reader(usual);
    }

    @Override
    public Object deserialize(JsonParser input, DeserializationContext context) throws IOException {
      if (!input.isExpectedStartObjectToken()) {
        return super.deserialize(input, context);
      }
      try (JsonParser plain = BsonValues.plain(context.readTree(input)).traverse()) {
        plain.nextToken();
        return super.deserialize(plain, context);
      }
    }
  }
}
