package tensorspan;

import java.util.Arrays;
import org.apache.spark.unsafe.Platform;

/** A growing byte buffer. It is written through Platform without bounds checks, so reserve space before writing. */
public final class GrowingBuffer {
    private static final long MAX_SIZE = Integer.MAX_VALUE - 64;

    public byte[] array = new byte[64];
    public int size;

    /** Adds `count` bytes at the end, and returns Platform's offset of the first. It may replace `array`. */
    public long reserve(long count) {
        int start = size;
        if (start + count > array.length) {
            grow(start + count);
        }
        size = (int) (start + count);
        return Platform.BYTE_ARRAY_OFFSET + (long) start;
    }

    public void putInt(int value) {
        long to = reserve(4L);
        Platform.putInt(array, to, value);
    }

    public void putLong(long value) {
        long to = reserve(8L);
        Platform.putLong(array, to, value);
    }

    public void copy(Object base, long from, long count) {
        long to = reserve(count);
        Platform.copyMemory(base, from, array, to, count);
    }

    /** Extends the buffer to at least `length` bytes, and sets the new bytes to `value`. */
    public void extend(int length, byte value) {
        if (length > size) {
            int start = size;
            reserve((long) (length - start));
            Arrays.fill(array, start, length, value);
        }
    }

    /** Grows the capacity to `times` the current size in one step, which copies less than repeated doubling. */
    public void reserveMultiple(double times) {
        long expected = (long) (size * times);
        if (expected > array.length) {
            grow(expected);
        }
    }

    private void grow(long needed) {
        if (needed > MAX_SIZE) {
            throw new IllegalStateException("RowTooLarge");
        }
        array = Arrays.copyOf(array, (int) Math.min(Math.max(needed, 2L * array.length), MAX_SIZE));
    }
}
