package tensorspan;

import java.text.CharacterIterator;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.unsafe.Platform;

/**
 * One node of a schema, with the Arrow buffers that it fills from Spark's "unsafe" rows.
 *
 * A row or a struct is a bit for each null, in words of 8 bytes, and then a slot of 8 bytes for each field. An array
 * is its length, such bits, and slots as wide as its items. A value of varying size lies after the slots, and its slot
 * holds its size and its distance from the start of the row, struct or array. A map is the size of its array of
 * keys, that array, and the array of values.
 *
 * bulk_format.py writes the layout that the constructor parses, and reads the buffers.
 */
public final class Column {
    private static final int NOTHING = 0;
    private static final int FIXED = 1;
    private static final int SHORT_DECIMAL = 2;
    private static final int LONG_DECIMAL = 3;
    private static final int BINARY = 4;
    private static final int LIST = 5;
    private static final int MAP = 6;
    private static final int STRUCT = 7;
    private static final String LETTERS = "n#dDblms";

    public int length;
    public int nulls;
    public final Bytes validity = new Bytes();
    public final Bytes offsets = new Bytes();
    public final Bytes data = new Bytes();

    private final int kind;
    private final int width;  // of a slot in an array
    private final Column[] children;

    /** Parses one node: a width in bytes or one of LETTERS, and after l, m and s the children and a full stop. */
    public Column(CharacterIterator layout) {
        char letter = layout.current();
        layout.next();
        boolean fixed = Character.isDigit(letter);
        kind = fixed ? FIXED : LETTERS.indexOf((int) letter);
        width = fixed ? letter - '0' : 8;
        List parsed = new ArrayList();
        if (kind >= LIST) {
            while (layout.current() != '.') {
                parsed.add(new Column(layout));
            }
            layout.next();
        }
        children = (Column[]) parsed.toArray(new Column[0]);
        clear();
    }

    /** Adds this node and all below it, parents first. */
    public void listInto(List nodes) {
        nodes.add(this);
        for (int i = 0; i < children.length; i++) {
            children[i].listInto(nodes);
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

    /** Until now the bitmap reached only to the last null. Without any it stays empty. */
    public void finishValidity() {
        if (nulls > 0) {
            validity.extend((length + 7) >>> 3, (byte) -1);
        }
    }

    public void appendStruct(Object base, long start) {
        Column[] fields = children;
        long slots = start + bitmapBytes(fields.length);
        long nullBits = 0;
        for (int i = 0; i < fields.length; i++) {
            if ((i & 63) == 0) {
                nullBits = Platform.getLong(base, start + (i >>> 3));
            }
            Column field = fields[i];
            long slot = slots + 8L * i;
            if (((nullBits >>> i) & 1L) != 0L) {
                field.appendNull();
            } else if (field.kind == FIXED) {
                field.appendSlot(Platform.getLong(base, slot));
            } else {
                field.append(base, start, Platform.getLong(base, slot));
            }
        }
        length++;
    }

    /** Writing all 8 bytes, and keeping only the value's, spares a branch on its width. */
    private void appendSlot(long slot) {
        data.putLong(slot);
        data.size -= 8 - width;
        length++;
    }

    private void append(Object base, long container, long slot) {
        long start = container + (slot >> 32);
        int size = (int) slot;
        switch (kind) {
            case SHORT_DECIMAL:
                data.putLong(slot);
                data.putLong(slot >> 63);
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
            boolean isNull = ((Platform.getLong(base, bitmap + 8L * (i >>> 6)) >>> i) & 1L) != 0L;
            if (isNull || kind == NOTHING) {
                appendNull();
            } else {
                append(base, array, Platform.getLong(base, slots + 8L * i));
            }
        }
    }

    private void appendNull() {
        markNull(length);
        if (kind == FIXED) {
            appendSlot(0L);
            return;
        }
        if (kind == SHORT_DECIMAL || kind == LONG_DECIMAL) {
            data.extend(data.size + 16, (byte) 0);
        } else if (hasOffsets()) {
            offsets.putInt(kind == BINARY ? data.size : children[0].length);
        } else if (kind == STRUCT) {
            for (int i = 0; i < children.length; i++) {
                children[i].appendNull();
            }
        }
        length++;
    }

    private void markNull(int index) {
        validity.extend((index >>> 3) + 1, (byte) -1);
        validity.array[index >>> 3] &= (byte) ~(1 << (index & 7));
        nulls++;
    }

    /** Spark keeps as few bytes as the number needs, highest first. Arrow wants 16, lowest first. */
    private void appendBigEndian(Object base, long start, int size) {
        int to = data.size;
        data.extend(to + 16, (byte) (Platform.getByte(base, start) >> 7));
        for (int i = 0; i < size && i < 16; i++) {
            data.array[to + i] = Platform.getByte(base, start + size - 1 - i);
        }
    }

    private boolean hasOffsets() {
        return kind == BINARY || kind == LIST || kind == MAP;
    }

    private static long bitmapBytes(int count) {
        return ((count + 63L) >>> 6) * 8;
    }
}
