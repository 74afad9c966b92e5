package transport

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
)

// Security is what the flags --tls-cert, --tls-key and --plaintext say about TCP
// listeners that carry secrets.
type Security struct {
	CertFile, KeyFile string
	Plaintext         bool
}

// Check reports settings that contradict each other, or that would send secrets
// over a network unencrypted. The listeners are address, which flag sets and
// which may be empty, and those of inherited that are TCP.
func (s Security) Check(flag, address string, inherited []net.Listener) error {
	var addresses []*net.TCPAddr
	for _, l := range inherited {
		if tcp, ok := l.Addr().(*net.TCPAddr); ok {
			addresses = append(addresses, tcp)
		}
	}
	if address != "" {
		tcp, err := net.ResolveTCPAddr("tcp", address)
		if err != nil {
			return fmt.Errorf("%s needs HOST:PORT: %w", flag, err)
		}
		addresses = append(addresses, tcp)
	}
	switch {
	case (s.CertFile == "") != (s.KeyFile == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case s.CertFile != "" && s.Plaintext:
		return errors.New("--plaintext contradicts --tls-cert")
	case s.CertFile != "" && len(addresses) == 0:
		return errors.New("--tls-cert needs " + flag)
	}
	for _, tcp := range addresses {
		if err := s.checkExposure(tcp); err != nil {
			return err
		}
	}
	return nil
}

func (s Security) checkExposure(address *net.TCPAddr) error {
	if address.IP.IsLoopback() || s.CertFile != "" || s.Plaintext {
		return nil
	}
	return fmt.Errorf("%s is not loopback, so secrets would cross the network readable: give --tls-cert and --tls-key, or --plaintext", address)
}

// Listen opens a TCP socket. It checks the address again, because a name need
// not resolve as it did for Check. TLS is the caller's to add.
func (s Security) Listen(address string) (net.Listener, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err == nil {
		err = s.checkExposure(resolved)
	}
	if err != nil {
		return nil, err
	}
	return net.ListenTCP("tcp", resolved)
}

// LoadCertificate returns nil if there is no TLS.
func (s Security) LoadCertificate() (*Certificate, error) {
	if s.CertFile == "" {
		return nil, nil
	}
	c := &Certificate{certFile: s.CertFile, keyFile: s.KeyFile}
	return c, c.Reload()
}

// A Certificate is a TLS key pair that can be replaced while it is in use. A nil
// one stands for no TLS.
type Certificate struct {
	certFile, keyFile string
	current           atomic.Pointer[tls.Certificate]
}

// Reload reads the files again. If that fails, the old pair stays in use.
func (c *Certificate) Reload() error {
	if c == nil {
		return nil
	}
	pair, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return fmt.Errorf("cannot load the TLS certificate %s with the key %s: %w", c.certFile, c.keyFile, err)
	}
	c.current.Store(&pair)
	return nil
}

// TLSConfig returns a configuration that always presents the latest pair.
func (c *Certificate) TLSConfig() *tls.Config {
	if c == nil {
		return nil
	}
	return &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.current.Load(), nil },
		MinVersion:     tls.VersionTLS12,
	}
}
