package tensorspan;

import java.io.InputStream;
import java.net.URI;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;

/** Opens files through Hadoop, by their encoded URIs. */
public final class HadoopFiles {
    public static InputStream open(String uri, Configuration settings) throws Throwable {
        Path path = new Path(new URI(uri));
        return path.getFileSystem(settings).open(path);
    }

    public static long size(String uri, Configuration settings) throws Throwable {
        Path path = new Path(new URI(uri));
        return path.getFileSystem(settings).getFileStatus(path).getLen();
    }
}
