#!/usr/bin/perl
# Usage: damage-handover.pl truncated|foreign COMMAND...
#
# As a unit's ExecStart, replaces the handover that systemd passes with a sealed
# memfd that holds half of it, or other text, and then runs COMMAND.
use strict;
use warnings;
use POSIX 'dup2';
use constant { SYS_memfd_create => 319, MFD_ALLOW_SEALING => 2, F_ADD_SEALS => 1033, ALL_SEALS => 15 };

my $damage = shift;
my @names = split /:/, $ENV{LISTEN_FDNAMES};
my ($fd) = map { 3 + $_ } grep { $names[$_] eq 'handover' } 0 .. $#names;
if (defined $fd) {
	open my $good, '<&', $fd or die $!;
	sysseek $good, 0, 0 or die $!;
	sysread $good, my $content, -s $good or die $!;
	$content = $damage eq 'truncated' ? substr($content, 0, length($content) / 2) : 'not a handover' x 100;

	my $name = 'damaged';
	open my $bad, '+<&=', syscall(SYS_memfd_create, $name, MFD_ALLOW_SEALING) or die $!;
	syswrite $bad, $content or die $!;
	fcntl $bad, F_ADD_SEALS, ALL_SEALS or die $!;
	dup2(fileno $bad, $fd) or die $!;
}
exec @ARGV or die $!;
