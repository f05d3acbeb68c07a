package tensorspan;

import java.io.IOException;
import java.io.OutputStream;
import java.text.StringCharacterIterator;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;

/**
 * Encodes rows as a series of messages. A message starts with five little-endian ints for each node of the schema: its
 * length, its null count, and the sizes of its three buffers. The buffers follow. Each part is padded to a multiple of
 * 16 bytes.
 */
public abstract class Messages implements Iterator {
    private static final byte[] PADDING = new byte[16];
    // The first sixteenth of a message predicts how large its buffers will be.
    private static final int SAMPLE_DIVISOR = 16;
    private static final double HEADROOM = 1.15;

    protected final long messageBytes;
    protected final Column root;
    private final List nodes = new ArrayList();
    private final List parts = new ArrayList();
    private boolean buffersSized;
    private byte[] reusedMessage = new byte[0];

    protected Messages(String layout, long messageBytes) {
        this.messageBytes = messageBytes;
        root = Column.parse(new StringCharacterIterator(layout));
        root.collectNodes(nodes);
    }

    public abstract boolean hasNext();

    /** Returns the next message, perhaps with spare bytes at its end, in an array that the next call may reuse. */
    public Object next() {
        int size = fill();
        if (reusedMessage.length < size || reusedMessage.length > size + size / 8) {
            reusedMessage = new byte[size < messageBytes ? size + size / 32 : size];
        }
        return copyInto(reusedMessage);
    }

    /** Returns the next message in a new array. */
    public byte[] nextCopy() {
        return copyInto(new byte[fill()]);
    }

    /** Encodes the next rows, and returns the size of the message that `writeTo` then writes. */
    public int fill() {
        for (int i = 0; i < nodes.size(); i++) {
            ((Column) nodes.get(i)).clear();
        }
        appendRows();
        GrowingBuffer header = new GrowingBuffer();
        parts.clear();
        parts.add(header);
        for (int i = 0; i < nodes.size(); i++) {
            describe((Column) nodes.get(i), header);
        }
        long size = 0;
        for (int i = 0; i < parts.size(); i++) {
            GrowingBuffer part = (GrowingBuffer) parts.get(i);
            size += part.size + padding(part);
        }
        if (size > Integer.MAX_VALUE - 64) {
            throw new IllegalStateException("RowTooLarge");
        }
        return (int) size;
    }

    public void writeTo(OutputStream out) throws IOException {
        for (int i = 0; i < parts.size(); i++) {
            GrowingBuffer part = (GrowingBuffer) parts.get(i);
            out.write(part.array, 0, part.size);
            out.write(PADDING, 0, padding(part));
        }
    }

    private byte[] copyInto(byte[] message) {
        int position = 0;
        for (int i = 0; i < parts.size(); i++) {
            GrowingBuffer part = (GrowingBuffer) parts.get(i);
            System.arraycopy(part.array, 0, message, position, part.size);
            position += part.size + padding(part);
        }
        return message;
    }

    /** Appends at least one row to the columns below `root`, and about `messageBytes` at most. */
    protected abstract void appendRows();

    protected long bufferedBytes() {
        long bytes = 0;
        for (int i = 0; i < nodes.size(); i++) {
            bytes += (long) ((Column) nodes.get(i)).offsets.size + ((Column) nodes.get(i)).data.size;
        }
        return bytes;
    }

    /** Gives the buffers their final capacity, as soon as the `taken` bytes of the first message predict it. */
    protected void sizeBuffersOnce(long taken) {
        if (buffersSized || taken <= messageBytes / SAMPLE_DIVISOR) {
            return;
        }
        buffersSized = true;
        double times = HEADROOM * messageBytes / taken;
        for (int i = 0; i < nodes.size(); i++) {
            ((Column) nodes.get(i)).offsets.reserveMultiple(times);
            ((Column) nodes.get(i)).data.reserveMultiple(times);
        }
    }

    private void describe(Column node, GrowingBuffer header) {
        node.finish();
        header.putInt(node.length);
        header.putInt(node.nulls);
        GrowingBuffer[] buffers = {node.validity, node.offsets, node.data};
        for (int i = 0; i < buffers.length; i++) {
            header.putInt(buffers[i].size);
            parts.add(buffers[i]);
        }
    }

    private static int padding(GrowingBuffer part) {
        return -part.size & 15;
    }
}
