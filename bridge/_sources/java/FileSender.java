package tensorspan;

import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/**
 * A thread that sends ranges of one file to the driver's Python process, until that closes the connection.
 *
 * It opens the file as the table's own reader would, so with the same credentials. parquet/jvm_file.py describes the
 * protocol.
 */
public final class FileSender extends Thread {
    private static final int CHUNK_BYTES = 512 << 10;
    private static final int HEADER_BYTES = 4;
    private static final long SIZE_REQUEST = -1L;

    private final TableFiles files;
    private final String uri;
    private final PartitionSender connector;
    private InputStream file;

    public FileSender(TableFiles files, String uri, PartitionSender connector) {
        super("tensorspan-file-sender");
        setDaemon(true);
        this.files = files;
        this.uri = uri;
        this.connector = connector;
    }

    public void run() {
        try {
            Socket socket = connector.connect();
            try {
                serve(new DataInputStream(socket.getInputStream()), new DataOutputStream(socket.getOutputStream()));
            } finally {
                socket.close();
                if (file != null) {
                    file.close();
                }
            }
        } catch (IOException closed) {
            // Python has closed the connection, or will see that it is closed.
        }
    }

    private void serve(DataInputStream in, DataOutputStream out) throws IOException {
        byte[] chunk = new byte[HEADER_BYTES + CHUNK_BYTES];
        while (true) {
            long offset = in.readLong();
            long length = in.readLong();
            try {
                if (offset == SIZE_REQUEST) {
                    out.write(ByteBuffer.allocate(HEADER_BYTES + 8).putInt(8).putLong(files.size(uri)).array());
                } else {
                    sendRange(offset, length, chunk, out);
                }
            } catch (Throwable error) {
                byte[] message = error.toString().getBytes(StandardCharsets.UTF_8);
                out.writeInt(-message.length);
                out.write(message);
            }
        }
    }

    private void sendRange(long offset, long length, byte[] chunk, DataOutputStream out) throws Throwable {
        if (file == null) {
            file = files.open(uri);
        }
        Reflection.call(file, "seek", Long.valueOf(offset));  // Hadoop's and Iceberg's streams share no interface.
        DataInputStream data = new DataInputStream(file);
        for (long left = length; left > 0; left -= CHUNK_BYTES) {
            int size = (int) Math.min(left, (long) CHUNK_BYTES);
            data.readFully(chunk, HEADER_BYTES, size);
            ByteBuffer.wrap(chunk).putInt(size);
            out.write(chunk, 0, HEADER_BYTES + size);
        }
    }
}
