package tensorspan;

import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.Serializable;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.Socket;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.TaskContext;
import org.apache.spark.util.Utils;
import scala.collection.JavaConverters;
import scala.runtime.AbstractFunction2;

/**
 * A task that sends its partition to the driver's Python process. partition_server.py describes the protocol.
 *
 * On the driver's machine it sends the messages itself, and returns the id of its attempt. On other machines it returns
 * the messages, and the driver's JVM forwards them.
 */
public final class PartitionSender extends AbstractFunction2 implements Serializable {
    private static final long serialVersionUID = 1L;
    private static final int HANDSHAKE_MILLIS = 60000;

    private final Encoder encoder;
    private final long maxRows;
    private final String driverHost;
    private final int port;
    private final byte[] clientSecret;
    private final byte[] serverSecret;

    public PartitionSender(Encoder encoder, long maxRows, int port, byte[] clientSecret, byte[] serverSecret) {
        this.encoder = encoder;
        this.maxRows = maxRows;
        this.driverHost = Utils.localHostName();
        this.port = port;
        this.clientSecret = clientSecret;
        this.serverSecret = serverSecret;
    }

    public Object apply(Object context, Object rows) {
        TaskContext task = (TaskContext) context;
        Messages messages = encoder.encode(JavaConverters.asJavaIterator((scala.collection.Iterator) rows), maxRows);
        Socket socket = Utils.localHostName().equals(driverHost) ? tryToConnect() : null;
        if (socket == null) {
            List encoded = new ArrayList();
            while (messages.hasNext()) {
                encoded.add(messages.nextCopy());
            }
            return encoded.toArray(new byte[0][]);
        }
        send(socket, task.partitionId(), task.taskAttemptId(), messages, new byte[0][]);
        return Long.valueOf(task.taskAttemptId());
    }

    /** Sends rows that the driver already has, without a task. */
    public void sendRows(java.util.Iterator rows, int partition, long attempt) throws IOException {
        send(connect(), partition, attempt, encoder.encode(rows, maxRows), new byte[0][]);
    }

    /** Sends the messages that a task returned to the driver. */
    public void forward(byte[][] messages, int partition, long attempt) throws IOException {
        send(connect(), partition, attempt, null, messages);
    }

    /** Connects, and verifies the server's secret, so that no row goes to another program. */
    public Socket connect() throws IOException {
        Socket socket = new Socket(Proxy.NO_PROXY);
        try {
            socket.connect(new InetSocketAddress("127.0.0.1", port), HANDSHAKE_MILLIS);
            socket.setTcpNoDelay(true);
            socket.setSoTimeout(HANDSHAKE_MILLIS);
            socket.getOutputStream().write(clientSecret);
            byte[] received = new byte[serverSecret.length];
            new DataInputStream(socket.getInputStream()).readFully(received);
            if (!MessageDigest.isEqual(received, serverSecret)) {
                throw new IOException("another program listens on the port");
            }
            socket.setSoTimeout(0);
            return socket;
        } catch (IOException error) {
            socket.close();
            throw error;
        }
    }

    /** Returns null if the server is out of reach, as it is from another container on the same host. */
    private Socket tryToConnect() {
        try {
            return connect();
        } catch (IOException error) {
            return null;
        } catch (SecurityException error) {
            return null;
        }
    }

    private static void send(Socket socket, int partition, long attempt, Messages unencoded, byte[][] encoded) {
        try {
            try {
                BufferedOutputStream buffered = new BufferedOutputStream(socket.getOutputStream(), 1 << 16);
                DataOutputStream out = new DataOutputStream(buffered);
                out.writeInt(partition);
                out.writeLong(attempt);
                while (unencoded != null && unencoded.hasNext()) {
                    out.writeInt(unencoded.fill());
                    unencoded.writeTo(out);
                }
                for (int i = 0; i < encoded.length; i++) {
                    out.writeInt(encoded[i].length);
                    out.write(encoded[i]);
                }
                out.writeInt(0);
                out.flush();
                new DataInputStream(socket.getInputStream()).readByte();  // the server's acknowledgement
            } finally {
                socket.close();
            }
        } catch (IOException error) {
            org.apache.spark.unsafe.Platform.throwException(error);
        }
    }
}
