import java.io.File;
import java.io.FileOutputStream;
import java.io.OutputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/** HDFS and YARN on loopback. It writes their settings to the folder conf, and runs until it is killed. */
public class MiniCluster {
    public static void main(String[] arguments) throws Exception {
        Configuration settings = new YarnConfiguration();
        for (String server : new String[] {"dfs.namenode.rpc", "dfs.namenode.http"}) {
            settings.set(server + "-bind-host", "127.0.0.1");
        }
        for (String server : new String[] {"yarn.resourcemanager", "yarn.nodemanager"}) {
            settings.set(server + ".hostname", "127.0.0.1");
            settings.set(server + ".bind-host", "127.0.0.1");
        }
        settings.set("dfs.namenode.delegation.token.always-use", "true"); // tokens, though there is no Kerberos
        settings.set("hadoop.tmp.dir", new File("tmp").getAbsolutePath());
        settings.set("yarn.nodemanager.disk-health-checker.enable", "false");
        settings.set("yarn.nodemanager.pmem-check-enabled", "false");
        settings.set("yarn.nodemanager.vmem-check-enabled", "false");
        settings.set("yarn.minicluster.yarn.nodemanager.resource.memory-mb", "8192");
        settings.set("yarn.scheduler.capacity.root.queues", "default");
        settings.set("yarn.scheduler.capacity.root.default.capacity", "100");
        settings.set("yarn.scheduler.capacity.maximum-am-resource-percent", "1");

        new MiniDFSCluster.Builder(settings, new File("hdfs")).build().waitActive();
        MiniYARNCluster yarn = new MiniYARNCluster("yarn", 1, 1, 1);
        yarn.init(settings);
        yarn.start();
        yarn.waitForNodeManagersToConnect(60_000);

        // The mini cluster names a class of its own here, which Spark lacks.
        yarn.getConfig().set("net.topology.node.switch.mapping.impl", "org.apache.hadoop.net.ScriptBasedMapping");
        // A part's own defaults override core-site.xml, so each needs its file.
        new File("written").mkdir();
        for (String part : new String[] {"core", "hdfs", "yarn"}) {
            try (OutputStream file = new FileOutputStream("written/" + part + "-site.xml")) {
                yarn.getConfig().writeXml(file);
            }
        }
        new File("written").renameTo(new File("conf"));
        Thread.sleep(Long.MAX_VALUE);
    }
}
