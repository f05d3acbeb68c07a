package tensorspan;

import java.text.CharacterIterator;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.unsafe.Platform;

/**
 * One node of a schema, with the Arrow buffers that it fills from Spark's "unsafe" rows, or that a
 * `VectorCopier` fills.
 *
 * In the unsafe format, a row or a struct starts with a null bitmap in 8-byte words, followed by an 8-byte slot for each
 * field. An array has its length, a null bitmap, and slots as wide as its items. A value of varying size comes after
 * the slots, and its slot holds its size and its offset from the start of the row, struct or array. A map has the size
 * of its array of keys, then that array, and then the array of values.
 *
 * bulk_format.py writes the layout that the constructor parses, and reads the buffers.
 */
public final class Column {
    public static final int NULL_TYPE = 0;
    public static final int FIXED = 1;
    public static final int SHORT_DECIMAL = 2;
    public static final int LONG_DECIMAL = 3;
    public static final int BINARY = 4;
    public static final int LIST = 5;
    public static final int MAP = 6;
    public static final int STRUCT = 7;
    private static final String LETTERS = "n#dDblms";
    private static final int STAGE_BYTES = 24 << 10;  // fits the CPU's L1 cache
    private static final int MIN_STAGED_ROWS = 16;

    public int length;
    public int nulls;
    public final GrowingBuffer validity = new GrowingBuffer();
    public final GrowingBuffer offsets = new GrowingBuffer();
    public final GrowingBuffer data = new GrowingBuffer();

    public final int kind;
    public final int width;  // the bytes of one slot in an array
    public final Column[] children;

    // Spreading each row over the buffers of many fields would thrash the cache. So a struct first copies the null
    // bitmaps and slots of some rows to `stage`, and then moves its fields of fixed width out of it one at a time.
    private final int[] fixedFields;
    private final int[] otherFields;
    private final int stride;
    private final int stageRows;
    private final byte[] stage;
    private int staged;

    /** Parses one node, which is a width in bytes or one of LETTERS. After l, m and s come its children and a dot. */
    public static Column parse(CharacterIterator layout) {
        char letter = layout.current();
        layout.next();
        List children = new ArrayList();
        if (Character.isDigit(letter)) {
            return new Column(FIXED, letter - '0', children);
        }
        int kind = LETTERS.indexOf((int) letter);
        if (kind >= LIST) {
            while (layout.current() != '.') {
                children.add(parse(layout));
            }
            layout.next();
        }
        return new Column(kind, 8, children);
    }

    public static Column structOf(List fields) {
        return new Column(STRUCT, 8, fields);
    }

    private Column(int kind, int width, List children) {
        this.kind = kind;
        this.width = width;
        this.children = (Column[]) children.toArray(new Column[0]);
        fixedFields = fields(true);
        otherFields = fields(false);
        stride = (int) bitmapBytes(children.size()) + 8 * children.size();
        stageRows = Math.max(STAGE_BYTES / Math.max(stride, 1) & -8, MIN_STAGED_ROWS);
        stage = fixedFields.length == 0 ? null : new byte[stageRows * stride];
        clear();
    }

    private int[] fields(boolean fixed) {
        int[] found = new int[children.length];
        int count = 0;
        for (int i = 0; i < children.length; i++) {
            if (kind == STRUCT && (children[i].kind == FIXED) == fixed) {
                found[count++] = i;
            }
        }
        return Arrays.copyOf(found, count);
    }

    /** Adds this node and all below it, parents first. */
    public void collectNodes(List nodes) {
        nodes.add(this);
        for (int i = 0; i < children.length; i++) {
            children[i].collectNodes(nodes);
        }
    }

    public void clear() {
        length = 0;
        nulls = 0;
        validity.size = 0;
        offsets.size = 0;
        data.size = 0;
        if (hasOffsets()) {
            offsets.putInt(0);
        }
    }

    /** Completes the buffers. Call it on parents first. */
    public void finish() {
        unstage();
        if (nulls > 0) {  // until now the bitmap reached only to the last null
            validity.extend((length + 7) >>> 3, (byte) -1);
        }
    }

    public void appendStruct(Object base, long start) {
        if (stage != null) {
            long to = stageRow();
            Platform.copyMemory(base, start, stage, to, (long) stride);
        }
        long slots = start + bitmapBytes(children.length);
        for (int k = 0; k < otherFields.length; k++) {
            int i = otherFields[k];
            if (isSet(base, start, i)) {
                children[i].appendNull();
            } else {
                children[i].append(base, start, Platform.getLong(base, slots + 8L * i));
            }
        }
        length++;
    }

    private long stageRow() {
        if (staged == stageRows) {
            unstage();
        }
        return Platform.BYTE_ARRAY_OFFSET + (long) stride * staged++;
    }

    /** Moves the staged rows' fields of fixed width to their own columns, and empties the stage. */
    private void unstage() {
        long slots = Platform.BYTE_ARRAY_OFFSET + bitmapBytes(children.length);
        int word = -1;
        long anyNull = 0L;
        for (int k = 0; k < fixedFields.length; k++) {
            int i = fixedFields[k];
            long bits = Platform.BYTE_ARRAY_OFFSET + 8L * (i >>> 6);
            if (word != i >>> 6) {
                word = i >>> 6;
                anyNull = 0L;
                for (int row = 0; row < staged; row++) {
                    anyNull |= Platform.getLong(stage, bits + (long) row * stride);
                }
            }
            if (((anyNull >>> i) & 1L) != 0L) {
                children[i].markNulls(stage, bits, stride, staged, i);
            }
            children[i].appendSlots(stage, slots + 8L * i, stride, staged);
        }
        staged = 0;
    }

    private void appendSlots(byte[] rows, long from, int step, int count) {
        long to = data.reserve((long) count * width);
        byte[] out = data.array;
        if (width == 8) {
            for (int row = 0; row < count; row++) {
                Platform.putLong(out, to + 8L * row, Platform.getLong(rows, from + (long) row * step));
            }
        } else if (width == 4) {
            for (int row = 0; row < count; row++) {
                Platform.putInt(out, to + 4L * row, Platform.getInt(rows, from + (long) row * step));
            }
        } else if (width == 2) {
            for (int row = 0; row < count; row++) {
                Platform.putShort(out, to + 2L * row, Platform.getShort(rows, from + (long) row * step));
            }
        } else {
            for (int row = 0; row < count; row++) {
                Platform.putByte(out, to + row, Platform.getByte(rows, from + (long) row * step));
            }
        }
        length += count;
    }

    /**
     * Copies one field's null bits from the staged rows to the validity bitmap, without a branch for each bit. Every
     * stage but the last has a multiple of 8 rows, so each starts at a whole byte of the bitmap.
     */
    private void markNulls(byte[] rows, long from, int step, int count, int bit) {
        validity.extend((length + count + 7) >>> 3, (byte) -1);
        for (int first = 0; first < count; first += 8) {
            int missing = 0;
            for (int row = Math.min(first + 8, count) - 1; row >= first; row--) {
                long nullBits = Platform.getLong(rows, from + (long) row * step);
                missing = missing << 1 | (int) (nullBits >>> bit) & 1;
            }
            validity.array[(length + first) >>> 3] = (byte) ~missing;
            nulls += Integer.bitCount(missing);
        }
    }

    /** Appends a non-null value whose slot is in the row, struct or array that starts at `container`. */
    private void append(Object base, long container, long slot) {
        long start = container + (slot >> 32);
        int size = (int) slot;
        switch (kind) {
            case SHORT_DECIMAL:
                appendUnscaled(slot);
                break;
            case LONG_DECIMAL:
                appendBigEndian(base, start, size);
                break;
            case BINARY:
                data.copy(base, start, (long) size);
                offsets.putInt(data.size);
                break;
            case LIST:
                children[0].appendItems(base, start);
                offsets.putInt(children[0].length);
                break;
            case MAP:
                children[0].appendItems(base, start + 8);
                children[1].appendItems(base, start + 8 + Platform.getLong(base, start));
                offsets.putInt(children[0].length);
                break;
            case STRUCT:
                appendStruct(base, start);
                return;
            default:
                appendNull();
                return;
        }
        length++;
    }

    /** Appends all items of the unsafe array that starts at `array`. */
    private void appendItems(Object base, long array) {
        int count = (int) Platform.getLong(base, array);
        long bitmap = array + 8;
        long slots = bitmap + bitmapBytes(count);
        if (kind == FIXED) {
            for (long word = bitmap; word < slots; word += 8) {
                int first = length + (int) (word - bitmap) * 8;
                for (long bits = Platform.getLong(base, word); bits != 0L; bits &= bits - 1) {
                    markNull(first + Long.numberOfTrailingZeros(bits));
                }
            }
            data.copy(base, slots, (long) count * width);
            length += count;
            return;
        }
        for (int i = 0; i < count; i++) {
            if (kind == NULL_TYPE || isSet(base, bitmap, i)) {
                appendNull();
            } else {
                append(base, array, Platform.getLong(base, slots + 8L * i));
            }
        }
    }

    public void appendNull() {
        markNull(length);
        if (kind == SHORT_DECIMAL || kind == LONG_DECIMAL) {
            data.extend(data.size + 16, (byte) 0);
        } else if (hasOffsets()) {
            offsets.putInt(kind == BINARY ? data.size : children[0].length);
        } else if (kind == STRUCT) {
            if (stage != null) {
                Platform.setMemory(stage, stageRow(), (long) stride, (byte) -1);  // every bit says null
            }
            for (int k = 0; k < otherFields.length; k++) {
                children[otherFields[k]].appendNull();
            }
        }
        length++;
    }

    public void markNull(int index) {
        validity.extend((index >>> 3) + 1, (byte) -1);
        validity.array[index >>> 3] &= (byte) ~(1 << (index & 7));
        nulls++;
    }

    /** Appends a decimal's unscaled value as 16 little-endian bytes. */
    public void appendUnscaled(long value) {
        data.putLong(value);
        data.putLong(value >> 63);
    }

    /** Appends a decimal, which Spark stores in as few big-endian bytes as it needs, as 16 little-endian bytes. */
    public void appendBigEndian(Object base, long start, int size) {
        int to = data.size;
        data.extend(to + 16, (byte) (Platform.getByte(base, start) >> 7));
        for (int i = 0; i < size && i < 16; i++) {
            data.array[to + i] = Platform.getByte(base, start + size - 1 - i);
        }
    }

    private boolean hasOffsets() {
        return kind == BINARY || kind == LIST || kind == MAP;
    }

    private static boolean isSet(Object base, long bitmap, int bit) {
        return ((Platform.getLong(base, bitmap + 8L * (bit >>> 6)) >>> bit) & 1L) != 0L;
    }

    private static long bitmapBytes(int count) {
        return ((count + 63L) >>> 6) * 8;
    }
}
