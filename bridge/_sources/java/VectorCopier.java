package tensorspan;

import java.lang.reflect.Field;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.execution.datasources.orc.OrcColumnVector;
import org.apache.spark.sql.execution.vectorized.WritableColumnVector;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.BooleanType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.DoubleType;
import org.apache.spark.sql.types.FloatType;
import org.apache.spark.sql.types.MapType;
import org.apache.spark.sql.types.StringType;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.types.UserDefinedType;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarArray;
import org.apache.spark.sql.vectorized.ColumnarMap;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.types.UTF8String;

/** Appends ranges of Spark's column vectors to a `Column`. It reads no value of a null, which may be garbage. */
public final class VectorCopier {
    // The getter for a type of fixed width. That of an integer is numbered by its width.
    private static final int BYTE = 1;
    private static final int SHORT = 2;
    private static final int INT = 4;
    private static final int LONG = 8;
    private static final int BOOLEAN = 9;
    private static final int FLOAT = 10;
    private static final int DOUBLE = 11;
    private static final int MIN_BULK_VALUES = 16;

    // A list is a range of another vector, and Spark has no public way to get at either.
    private static final Field ITEMS = Reflection.fieldOrNull(ColumnarArray.class, "data");
    private static final Field FIRST_ITEM = Reflection.fieldOrNull(ColumnarArray.class, "offset");

    private final Column column;
    private final DataType type;
    private final int getter;
    private final VectorCopier[] children;

    // The items of consecutive lists wait here, so that they are copied together.
    private ColumnVector pendingVector;
    private int pendingStart;
    private int pendingCount;

    public VectorCopier(Column column, DataType declared) {
        this.column = column;
        type = declared instanceof UserDefinedType ? ((UserDefinedType) declared).sqlType() : declared;
        getter = getterOf(type, column.width);
        children = new VectorCopier[column.children.length];
        for (int i = 0; i < children.length; i++) {
            children[i] = new VectorCopier(column.children[i], childType(type, i));
        }
    }

    public static boolean isSupported() {
        return ITEMS != null && FIRST_ITEM != null;
    }

    public void append(ColumnVector vector, int start, int count) {
        if (column.kind == Column.FIXED) {
            appendFixed(vector, start, count);
        } else if (column.kind == Column.BINARY) {
            appendBinaries(vector, start, start + count);
        } else if (column.kind == Column.LIST || column.kind == Column.MAP) {
            appendLists(vector, start, start + count);
        } else if (column.kind == Column.STRUCT) {
            appendStructs(vector, start, start + count);
        } else {
            appendDecimalsOrNulls(vector, start, start + count);
        }
    }

    private void appendFixed(ColumnVector vector, int start, int count) {
        // In Spark 3.5.0, the bulk getters ignore a vector's dictionary.
        boolean isPlain = vector instanceof WritableColumnVector && !((WritableColumnVector) vector).hasDictionary();
        if (isPlain && count >= MIN_BULK_VALUES) {
            copyInBulk(vector, start, count);
        } else {
            copyOneByOne(vector, start, count);
        }
        column.length += count;
    }

    private void copyInBulk(ColumnVector vector, int start, int count) {
        // Arrays of all primitive types have their first element at the same offset.
        column.data.copy(valuesOf(vector, start, count), (long) Platform.LONG_ARRAY_OFFSET, (long) count * column.width);
        if (vector.hasNull()) {
            for (int i = 0; i < count; i++) {
                if (vector.isNullAt(start + i)) {
                    column.markNull(column.length + i);
                }
            }
        }
    }

    private Object valuesOf(ColumnVector vector, int start, int count) {
        switch (getter) {
            case BOOLEAN: return vector.getBooleans(start, count);
            case BYTE: return vector.getBytes(start, count);
            case SHORT: return vector.getShorts(start, count);
            case INT: return vector.getInts(start, count);
            case LONG: return vector.getLongs(start, count);
            case FLOAT: return vector.getFloats(start, count);
            default: return vector.getDoubles(start, count);
        }
    }

    private void copyOneByOne(ColumnVector vector, int start, int count) {
        int width = column.width;
        int getter = this.getter;
        long to = column.data.reserve((long) count * width);
        byte[] out = column.data.array;
        for (int row = start; row < start + count; row++, to += width) {
            if (vector.isNullAt(row)) {
                column.markNull(column.length + row - start);
                continue;
            }
            switch (getter) {
                case BOOLEAN: Platform.putBoolean(out, to, vector.getBoolean(row)); break;
                case BYTE: Platform.putByte(out, to, vector.getByte(row)); break;
                case SHORT: Platform.putShort(out, to, vector.getShort(row)); break;
                case INT: Platform.putInt(out, to, vector.getInt(row)); break;
                case LONG: Platform.putLong(out, to, vector.getLong(row)); break;
                case FLOAT: Platform.putFloat(out, to, vector.getFloat(row)); break;
                default: Platform.putDouble(out, to, vector.getDouble(row));
            }
        }
    }

    private void appendBinaries(ColumnVector vector, int start, int stop) {
        // Spark's own vectors give any bytes as a string, without the copy that `getBinary` makes.
        boolean asString = type instanceof StringType || vector instanceof OrcColumnVector
            || (vector instanceof WritableColumnVector && !((WritableColumnVector) vector).hasDictionary());
        for (int row = start; row < stop; row++) {
            if (vector.isNullAt(row)) {
                column.markNull(column.length);
            } else if (asString) {
                UTF8String text = vector.getUTF8String(row);
                column.data.copy(text.getBaseObject(), text.getBaseOffset(), (long) text.numBytes());
            } else {
                byte[] bytes = vector.getBinary(row);
                column.data.copy(bytes, (long) Platform.BYTE_ARRAY_OFFSET, (long) bytes.length);
            }
            column.offsets.putInt(column.data.size);
            column.length++;
        }
    }

    private void appendLists(ColumnVector vector, int start, int stop) {
        for (int row = start; row < stop; row++) {
            if (vector.isNullAt(row)) {
                column.markNull(column.length);
            } else if (column.kind == Column.LIST) {
                children[0].addPending(vector.getArray(row));
            } else {
                ColumnarMap map = vector.getMap(row);
                children[0].addPending(map.keyArray());
                children[1].addPending(map.valueArray());
            }
            column.offsets.putInt(children[0].column.length + children[0].pendingCount);
            column.length++;
        }
        for (int i = 0; i < children.length; i++) {
            children[i].appendPending();
        }
    }

    private void addPending(ArrayData list) {
        if (list.numElements() == 0) {
            return;
        }
        try {
            ColumnVector items = (ColumnVector) ITEMS.get(list);
            int first = FIRST_ITEM.getInt(list);
            if (items != pendingVector || first != pendingStart + pendingCount) {
                appendPending();
                pendingVector = items;
                pendingStart = first;
            }
            pendingCount += list.numElements();
        } catch (IllegalAccessException error) {
            throw new IllegalStateException(error);
        }
    }

    private void appendPending() {
        if (pendingCount > 0) {
            append(pendingVector, pendingStart, pendingCount);
        }
        pendingVector = null;
        pendingCount = 0;
    }

    private void appendStructs(ColumnVector vector, int start, int stop) {
        while (start < stop) {
            int nextNull = start;
            while (nextNull < stop && !vector.isNullAt(nextNull)) {
                nextNull++;
            }
            for (int i = 0; i < children.length && nextNull > start; i++) {
                children[i].append(vector.getChild(i), start, nextNull - start);
            }
            column.length += nextNull - start;
            if (nextNull < stop) {
                appendNull();
            }
            start = nextNull + 1;
        }
    }

    private void appendDecimalsOrNulls(ColumnVector vector, int start, int stop) {
        for (int row = start; row < stop; row++) {
            if (column.kind == Column.NULL_TYPE || vector.isNullAt(row)) {
                appendNull();
                continue;
            }
            Decimal value = vector.getDecimal(row, ((DecimalType) type).precision(), ((DecimalType) type).scale());
            if (column.kind == Column.SHORT_DECIMAL) {
                column.appendUnscaled(value.toUnscaledLong());
            } else {
                byte[] bytes = value.toJavaBigDecimal().unscaledValue().toByteArray();
                column.appendBigEndian(bytes, (long) Platform.BYTE_ARRAY_OFFSET, bytes.length);
            }
            column.length++;
        }
    }

    private void appendNull() {
        if (column.kind != Column.FIXED && column.kind != Column.STRUCT) {
            column.appendNull();
            return;
        }
        column.markNull(column.length++);
        if (column.kind == Column.FIXED) {
            column.data.reserve((long) column.width);
        }
        for (int i = 0; i < children.length; i++) {
            children[i].appendNull();
        }
    }

    private static int getterOf(DataType type, int width) {
        if (type instanceof BooleanType) {
            return BOOLEAN;
        }
        if (type instanceof FloatType) {
            return FLOAT;
        }
        return type instanceof DoubleType ? DOUBLE : width;
    }

    private static DataType childType(DataType type, int index) {
        if (type instanceof ArrayType) {
            return ((ArrayType) type).elementType();
        }
        if (type instanceof MapType) {
            return index == 0 ? ((MapType) type).keyType() : ((MapType) type).valueType();
        }
        return ((StructType) type).fields()[index].dataType();
    }
}
